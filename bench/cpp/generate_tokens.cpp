// The worker for kiln::Generator in the benchmark of generation. It answers as generation/worker.py does.

#include <kiln/kiln.h>
#include <sys/prctl.h>

#include <chrono>
#include <csignal>
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

double seconds_between(Clock::time_point start, Clock::time_point end) {
  return std::chrono::duration<double>(end - start).count();
}

nlohmann::json time_one(std::optional<kiln::Generator>& generator, const char* file, std::int64_t length,
                        std::int64_t count) {
  const auto started = Clock::now();
  if (!generator) generator.emplace(kiln::load(file, {.map = true}));
  const auto loaded = Clock::now();
  std::vector<std::int64_t> prompt(length);
  for (std::int64_t position = 0; position < length; ++position) prompt[position] = 100 + position * 7919 % 20000;
  generator->reset();
  const auto tokens =
      generator->generate(prompt, {.max_new_tokens = count, .min_new_tokens = count, .do_sample = false});
  return {{"load", seconds_between(started, loaded)},
          {"seconds", seconds_between(loaded, Clock::now())},
          {"tokens", tokens}};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: generate_tokens MODEL");
  // A stopped process would never see its input close.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::optional<kiln::Generator> generator;
  for (std::string line; std::getline(std::cin, line);) {
    const auto request = nlohmann::json::parse(line);
    const nlohmann::json value = request[0] == "time" ? time_one(generator, argv[1], request[1], request[2]) : nullptr;
    std::cout << nlohmann::json{{"value", value}} << '\n' << std::flush;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "generate_tokens: " << error.what() << '\n';
  return 1;
}
