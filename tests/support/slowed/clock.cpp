// kiln stops compiling when that takes too long, and under an emulator or a sanitizer all of it does. The linker sends
// kiln's readings of a thread's time here, so that it decides as it would at full speed.

#include <cstdint>
#include <ctime>

extern "C" int __real_clock_gettime(clockid_t clock, timespec* time);

extern "C" int __wrap_clock_gettime(clockid_t clock, timespec* time) {
  constexpr std::int64_t kSlowdown = 25;
  constexpr std::int64_t kSecond = 1'000'000'000;
  const int status = __real_clock_gettime(clock, time);
  if (status == 0 && clock == CLOCK_THREAD_CPUTIME_ID) {
    const std::int64_t scaled = (time->tv_sec * kSecond + time->tv_nsec) / kSlowdown;
    *time = {scaled / kSecond, scaled % kSecond};
  }
  return status;
}
