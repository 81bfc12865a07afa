#include <zlib.h>

#include "serialize/support/limits.h"
#include "serialize/zip/writer.h"
#include "tests/serialize/samples.h"

namespace kiln::serialize {
namespace {

using namespace std::string_literals;

/// A zip with right checksums around any pickle, and a storage "0" of four floats.
std::string zip_around(const std::string& pickle) {
  std::string bytes;
  ZipWriter zip([&](std::string_view part) { bytes += part; });
  zip.add("archive/data.pkl", pickle);
  zip.add("archive/data/0", std::string(16, '\0'));
  zip.finish();
  return bytes;
}

TEST(Damage, EveryCutIsRefused) {
  const std::string bytes = bytes_of(sample_state());
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    ASSERT_TRUE(fails_saying(size < 2 ? "" : "cut short", [&] { load_bytes(bytes.substr(0, size)); })) << size;
  }
}

TEST(Damage, EveryFlippedByteIsRefusedOrHarmless) {
  const std::string bytes = bytes_of(sample_state());
  for (std::size_t position = 0; position < bytes.size(); ++position) {
    for (const int bits : {0x01, 0x08, 0xFF}) {
      std::string damaged = bytes;
      damaged[position] = static_cast<char>(damaged[position] ^ bits);
      std::string saved_again = bytes;
      try {
        saved_again = bytes_of(load_bytes(damaged));
      } catch (const FormatError&) {
        continue;
      }
      ASSERT_EQ(saved_again, bytes) << "byte " << position;
    }
  }
}

TEST(Damage, SizesInTheDirectoryAreCheckedBeforeTheyAreAllocated) {
  const std::string bytes = zip_around("N.");
  const std::size_t entry = bytes.find("PK\1\2");
  const std::string huge = "\xF0\xFF\xFF\x7F";
  std::string stored = bytes;
  stored.replace(entry + 20, 8, huge + huge);
  EXPECT_TRUE(fails_saying("more than its own size", [&] { load_bytes(stored); }));
  std::string deflated = bytes;
  deflated.replace(entry + 24, 4, huge)[entry + 10] = Z_DEFLATED;
  EXPECT_TRUE(fails_saying("would grow", [&] { load_bytes(deflated); }));
  deflated.replace(entry + 24, 4, "\0\0\0\x08"s);
  EXPECT_TRUE(fails_saying("its pickle would grow", [&] { load_bytes(deflated); }));
}

TEST(Damage, MalformedPicklesAreRefused) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "ends too early"},
      {"X\xFF\xFF\xFF\x7F.", "ends too early"},
      {"cno newline", "ends too early"},
      {".", "lacks an operand"},
      {"N(\x85.", "lacks an operand"},
      {"t.", "never began"},
      {"h\x05.", "an object that it lacks"},
      {"}(Nu.", "do not fit"},
      {"NNa.", "do not fit"},
      {"NN\x93.", "misspells"},
      {"Nr\xFF\xFF\xFF\xFF.", "limit"},
      {"?", "unknown opcode"},
      {std::string(limits::kPickleOpcodes + 1, '('), "limit"},
      {"N" + std::string(300'000, '\x85') + ".", "a sequence of 1"},
  };
  for (const auto& [pickle, message] : cases) {
    EXPECT_TRUE(fails_saying(message, [&] { load_bytes(zip_around(pickle)); })) << pickle.substr(0, 20);
  }
}

/// Pickles a kiln dict whose one weight is `tensor`, itself a pickle.
std::string file_with_weight(const std::string& tensor) {
  const std::string program = to_contents(state_of({{"w", torch::zeros({4})}})).program;
  const auto size = static_cast<std::uint32_t>(program.size());
  return zip_around("}(U\x0bkiln_formatK\x01U\x07programX" + std::string(reinterpret_cast<const char*>(&size), 4) +
                    program +
                    "U\x09"
                    "constants}U\x0astate_dict}U\x01w" +
                    tensor + "su.");
}

std::string pickled(std::int64_t number) { return "\x8a\x08" + std::string(reinterpret_cast<const char*>(&number), 8); }

struct View {
  ir::Shape sizes = {4};
  ir::Shape strides = {1};
  std::int64_t offset = 0;
  std::int64_t storage_size = 4;
  char key = '0';
};

std::string file_with_view(const View& view) {
  std::string tensor = "ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x01"s + view.key +
                       "N" + pickled(view.storage_size) + "tQ" + pickled(view.offset);
  for (const ir::Shape& shape : {view.sizes, view.strides}) {
    tensor += "(";
    for (const std::int64_t number : shape) tensor += pickled(number);
    tensor += "t";
  }
  return file_with_weight(tensor + "\x89NtR");
}

TEST(Damage, ATensorCannotReachOutsideItsStorage) {
  EXPECT_EQ(load_bytes(file_with_view({})).tensors[0].tensor.numel(), 4);
  constexpr std::int64_t kHuge = std::int64_t{1} << 40;
  const std::vector<std::pair<View, std::string>> cases = {
      {{.sizes = {5}}, "past the end"},
      {{.strides = {2}}, "past the end"},
      {{.offset = 1}, "past the end"},
      {{.offset = -1}, "out of range"},
      {{.sizes = {-1}}, "out of range"},
      {{.strides = {-1}, .offset = 3}, "out of range"},
      {{.sizes = {kHuge + 1}, .strides = {kHuge}}, "out of range"},
      {{.sizes = {0, kHuge, kHuge}, .strides = {0, 0, 0}}, "out of range"},
      {{.sizes = {kHuge}, .strides = {0}}, "expanded"},
      {{.sizes = {2, 2}}, "differ in number"},
      {{.sizes = ir::Shape(65, 1), .strides = ir::Shape(65, 1)}, "dimensions"},
      {{.storage_size = kHuge}, "but has 16"},
      {{.key = '1'}, "lacks the storage '1'"},
  };
  for (const auto& [view, message] : cases) {
    EXPECT_TRUE(fails_saying(message, [&] { load_bytes(file_with_view(view)); }));
  }
}

TEST(Damage, ANameOrAShapeCannotBeRepeatedAtWill) {
  const auto file_with_items = [](const std::string& first, const std::string& next) {
    return file_with_weight(
        "ctorch._utils\n_rebuild_tensor_v2\nq\x01((U\x07storagectorch\nFloatStorage\nU\x01"
        "0NK\x04tQK\0("s +
        repeated("K\x01", limits::kRank) + "tq\x02h\x02\x89Ntq\x03Rq\x04s" + first + repeated(next, 20'000) +
        "U\x01zN");
  };
  const std::string long_name = "X\0\x04\0\0"s + std::string(limits::kNameBytes, 'a') + "q\x05h\x04s";
  EXPECT_TRUE(fails_saying("its tensors' names", [&] { load_bytes(file_with_items(long_name, "h\x05h\x04s")); }));
  EXPECT_TRUE(fails_saying("dimensions in its", [&] { load_bytes(file_with_items("", "U\x01vh\x01h\x03Rs")); }));
}

TEST(Damage, AWeightMustBeAPlainTensor) {
  EXPECT_TRUE(fails_saying("'marker.touch'", [] { load_bytes(file_with_weight("cmarker\ntouch\n)R")); }));
  EXPECT_TRUE(fails_saying("should be a tensor", [] { load_bytes(file_with_weight("N")); }));
  const std::string own_argument =
      "ctorch._tensor\n_rebuild_from_type_v2\nq\x01]q\x02(h\x01Nh\x02"
      "eR";
  EXPECT_TRUE(fails_saying("in terms of itself", [&] { load_bytes(file_with_weight(own_argument)); }));
}

TEST(Damage, ANewerFormatSaysToUpgradeWhateverElseItHolds) {
  EXPECT_TRUE(fails_saying("in format 3", [] { load_bytes(zip_around("}U\x0bkiln_formatK\x03s.")); }));
}

}  // namespace
}  // namespace kiln::serialize
