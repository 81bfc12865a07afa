#include <caffe2/serialize/inline_container.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>

#include "tests/serialize/samples.h"
#include "tests/support/scratch_folder.h"

namespace kiln::serialize {
namespace {

namespace fs = std::filesystem;
using testing::read_file;
using testing::ScratchFolder;

/// Counts of elements.
constexpr std::int64_t kSmall = 500'000;
constexpr std::int64_t kLarge = 4'500'001;

State filled_state(int first, std::int64_t count = kSmall) {
  return state_of({{"w", torch::arange(first, first + count, torch::kInt32)}});
}

std::ptrdiff_t count_files(const ScratchFolder& folder) {
  return std::distance(fs::directory_iterator(folder.path()), fs::directory_iterator());
}

TEST(Saving, AKilledWriterLeavesTheOldFileOrTheNew) {
  const ScratchFolder folder;
  const std::array<State, 2> states = {filled_state(1), filled_state(2, kLarge)};
  const std::array<std::string, 2> whole = {bytes_of(states[0]), bytes_of(states[1])};
  save(states[0], folder / "net.pt");
  for (unsigned round = 0; round < 50; ++round) {
    std::array<int, 2> started{};
    ASSERT_EQ(::pipe(started.data()), 0);
    const pid_t writer = ::fork();
    ASSERT_GE(writer, 0);
    if (writer == 0) {
      ::close(started[1]);
      ::alarm(60);
      for (unsigned turn = round;; ++turn) save(states.at(turn % 2), folder / "net.pt");
    }
    ::close(started[1]);
    char byte = 0;
    EXPECT_EQ(::read(started[0], &byte, 1), 0);
    ::close(started[0]);
    ::usleep(round * 400);
    ::kill(writer, SIGKILL);
    int status = 0;
    ::waitpid(writer, &status, 0);
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    const std::string left = read_file(folder / "net.pt");
    ASSERT_TRUE(left == whole[0] || left == whole[1]) << "round " << round;
  }
}

TEST(Saving, AFailedWriteLeavesTheOldFileAndNoOther) {
  const ScratchFolder folder;
  save(sample_state(), folder / "net.pt");
  rlimit unlimited{};
  ::getrlimit(RLIMIT_FSIZE, &unlimited);
  // The room ends early in the file, late in it, and within its last write.
  const std::vector<std::pair<std::int64_t, rlim_t>> cases = {
      {kSmall, 1'000'000}, {kLarge, 1'000'001}, {kLarge, 17'500'000}, {kLarge, 18'000'000}};
  for (const auto& [count, room] : cases) {
    const State state = filled_state(1, count);
    const rlimit small{room, unlimited.rlim_max};
    const auto old_handler = std::signal(SIGXFSZ, SIG_IGN);
    ::setrlimit(RLIMIT_FSIZE, &small);
    const auto failure = fails_saying<Error>("File too large", [&] { save(state, folder / "net.pt"); });
    ::setrlimit(RLIMIT_FSIZE, &unlimited);
    std::signal(SIGXFSZ, old_handler);

    EXPECT_TRUE(failure) << room;
    expect_same_state(load(folder / "net.pt"), sample_state());
    EXPECT_EQ(count_files(folder), 1);
  }
}

TEST(Saving, ALargeFileHasTheBytesThatAStreamGets) {
  const ScratchFolder folder;
  const State state = filled_state(1, kLarge);
  save(state, folder / "net.pt");
  EXPECT_TRUE(read_file(folder / "net.pt") == bytes_of(state));
  expect_same_state(load(folder / "net.pt"), state);
}

/// Changes a tensor whenever bytes arrive, as a thread that trains might.
class MeddlingBuffer : public std::stringbuf {
 public:
  explicit MeddlingBuffer(at::Tensor weights) : weights_(std::move(weights)) {}

 protected:
  std::streamsize xsputn(const char* bytes, std::streamsize count) override {
    weights_.add_(1);
    return std::stringbuf::xsputn(bytes, count);
  }

 private:
  at::Tensor weights_;
};

TEST(Saving, WeightsThatChangeMeanwhileStillMatchTheirChecksum) {
  const State state = filled_state(1);
  MeddlingBuffer buffer(state.tensors[0].tensor);
  std::ostream stream(&buffer);
  save(state, stream);
  EXPECT_GT(load_bytes(buffer.str()).tensors[0].tensor[kSmall - 1].item<int>(), kSmall);
}

TEST(Saving, ATensorThatCannotBeSavedIsNamedAndTheOldFileStays) {
  const ScratchFolder folder;
  save(sample_state(), folder / "net.pt");
  const at::Tensor freed = torch::ones({4});
  freed.storage().set_nbytes(0);
  const NamedTensors cases = {{"'w' is not dense", torch::eye(2).to_sparse()},
                              {"'w' is on the meta device", torch::empty({2}, torch::kMeta)},
                              {"'w' has had its storage freed", freed},
                              {"'w' is undefined", {}}};
  for (const auto& [message, tensor] : cases) {
    EXPECT_TRUE(fails_saying<Error>(message, [&] { save(state_of({{"w", tensor}}), folder / "net.pt"); }));
  }
  expect_same_state(load(folder / "net.pt"), sample_state());
  EXPECT_EQ(count_files(folder), 1);
}

TEST(Saving, ABadPathOrStreamIsReportedWithItsCause) {
  const ScratchFolder folder;
  EXPECT_TRUE(fails_saying<Error>("No such file", [&] { save(sample_state(), folder / "absent/net.pt"); }));
  EXPECT_TRUE(fails_saying<Error>("Is a directory", [&] { save(sample_state(), folder.path()); }));
  EXPECT_TRUE(fails_saying<Error>("path is empty", [&] { save(sample_state(), ""); }));
  EXPECT_TRUE(fails_saying<Error>("absent.pt': opening it failed: No such", [&] { load(folder / "absent.pt"); }));
  const fs::path with_null = folder.path() / std::string("a\0b", 3);
  EXPECT_TRUE(fails_saying<Error>("null character", [&] { save(sample_state(), with_null); }));
  EXPECT_TRUE(fails_saying<Error>("null character", [&] { load(with_null); }));
  EXPECT_TRUE(fails_saying("is a folder", [&] { load(folder.path()); }));
  std::fstream unopened(folder / "absent/net.pt");
  EXPECT_TRUE(fails_saying<Error>("writing to it failed", [&] { save(sample_state(), unopened); }));
  EXPECT_TRUE(fails_saying<Error>("not open", [&] { load(unopened); }));
}

TEST(Saving, KeepsALinkAndTheFilesPermissions) {
  const ScratchFolder folder;
  fs::create_symlink("net.pt", folder / "latest.pt");
  save(filled_state(1), folder / "latest.pt");
  fs::permissions(folder / "net.pt", fs::perms::owner_read | fs::perms::owner_write);
  save(sample_state(), folder / "latest.pt");
  EXPECT_TRUE(fs::is_symlink(folder / "latest.pt"));
  EXPECT_EQ(fs::status(folder / "net.pt").permissions(), fs::perms::owner_read | fs::perms::owner_write);
  expect_same_state(load(folder / "net.pt"), sample_state());
}

TEST(Saving, WritesThroughANamedPipe) {
  const ScratchFolder folder;
  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), 0600), 0);
  auto loaded = std::async(std::launch::async, [&] { return load(folder / "pipe"); });
  save(filled_state(3), folder / "pipe");
  expect_same_state(loaded.get(), filled_state(3));
  EXPECT_TRUE(fs::is_fifo(folder / "pipe"));
}

/// Leaves a hole for each block of zeros, so that a huge file costs no disk.
class SparseFile : public std::filebuf {
 protected:
  std::streamsize xsputn(const char* bytes, std::streamsize count) override {
    if (bytes[0] != 0 || std::memcmp(bytes, bytes + 1, count - 1) != 0) return std::filebuf::xsputn(bytes, count);
    pubseekoff(count, std::ios::cur);
    return count;
  }
};

TEST(Saving, SizesAndOffsetsPastFourGigabytesSurvive) {
  constexpr std::int64_t kBytes = (std::int64_t{1} << 32) + 100;
  void* zeros = ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(zeros, MAP_FAILED);
  const at::Tensor huge =
      torch::from_blob(zeros, {kBytes}, [](void* start) { ::munmap(start, kBytes); }, torch::kUInt8);
  huge[kBytes - 1] = 7;

  const ScratchFolder folder;
  SparseFile file;
  std::ostream stream(file.open(folder / "huge.pt", std::ios::out | std::ios::binary));
  save(state_of({{"huge", huge}, {"after", torch::arange(5)}}), stream);
  const State loaded = load(folder / "huge.pt", {Backing::File});
  EXPECT_EQ(loaded.tensors[0].tensor.numel(), kBytes);
  EXPECT_EQ(loaded.tensors[0].tensor[kBytes - 1].item<int>(), 7);
  EXPECT_TRUE(loaded.tensors[1].tensor.equal(torch::arange(5)));

  caffe2::serialize::PyTorchStreamReader libtorch_reader((folder / "huge.pt").string());
  EXPECT_EQ(libtorch_reader.getRecordSize("data/0"), kBytes);
  const auto [after, size] = libtorch_reader.getRecord("data/1");
  EXPECT_TRUE(torch::from_blob(after.get(), {5}, torch::kInt64).equal(torch::arange(5)));
}

}  // namespace
}  // namespace kiln::serialize
