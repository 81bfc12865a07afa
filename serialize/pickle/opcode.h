#pragma once

#include <cstdint>

namespace kiln::serialize::pickle {

/// The opcodes that Python writes under protocols 2 to 5, less those for extension codes and out-of-band buffers.
enum class Opcode : std::uint8_t {
  Mark = '(',
  Stop = '.',
  Pop = '0',
  PopMark = '1',
  Protocol = 0x80,
  Frame = 0x95,

  None = 'N',
  True = 0x88,
  False = 0x89,
  UInt8 = 'K',
  UInt16 = 'M',
  Int32 = 'J',
  Long8 = 0x8A,
  Long32 = 0x8B,
  Float = 'G',

  // The number is the width of the length that comes first.
  Text8 = 0x8C,
  Text32 = 'X',
  Text64 = 0x8D,
  OldString8 = 'U',
  OldString32 = 'T',
  Bytes8 = 'C',
  Bytes32 = 'B',
  Bytes64 = 0x8E,
  ByteArray64 = 0x96,

  EmptyTuple = ')',
  Tuple = 't',
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  EmptyList = ']',
  Append = 'a',
  Appends = 'e',
  EmptyDict = '}',
  SetItem = 's',
  SetItems = 'u',
  EmptySet = 0x8F,
  AddItems = 0x90,
  FrozenSet = 0x91,

  Put8 = 'q',
  Put32 = 'r',
  Memoize = 0x94,
  Get8 = 'h',
  Get32 = 'j',

  Global = 'c',
  StackGlobal = 0x93,
  Reduce = 'R',
  NewObject = 0x81,
  NewObjectWithKeywords = 0x92,
  Build = 'b',
  PersistentId = 'Q',
};

}  // namespace kiln::serialize::pickle
