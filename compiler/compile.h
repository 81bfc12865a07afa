#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "compiler/codegen/jit.h"
#include "compiler/decompose/geometry.h"
#include "compiler/lower/program.h"
#include "compiler/passes/passes.h"

namespace kiln::compiler {

enum class Stage : std::uint8_t { Optimise, Generate };

struct Settings {
  passes::Tuning tuning;
  ir::DType default_dtype = ir::DType::Float32;
  /// The most that compiling uses.
  int threads = 1;
  /// The name of a pass to leave out, for tests.
  std::string_view without_pass;
  /// Told as each stage begins, which may be more than once.
  std::function<void(Stage)> begin_stage = [](Stage) {};
  /// Beside the trace's captures, or empty.
  std::vector<ir::Encoding> encodings = {};
};

struct Code {
  /// Without its kernels, which are in `kernels`.
  lower::Program program;
  std::vector<codegen::MachineCode> kernels;
};

struct Compilation {
  /// These two are set by `compile_for_ranges`. The recording has expressions for the symbols that are open.
  std::unique_ptr<const ir::Symbols> symbols;
  ir::Recording general;
  decompose::Geometry geometry;
  /// As in `decompose::Functional`.
  std::vector<ir::StorageId> output_storages;
  std::vector<bool> generated;
  Code main;
  /// What each `Folded` buffer holds, and the code that computes it.
  std::vector<std::pair<ir::Graph, Code>> folds;
};

/// Compiles for the recorded sizes alone.
Compilation compile(const ir::Recording& recording, const Settings& settings);

/// `recording` is a replay of `symbolic` with these `values` of its symbols. Leaves as many of them open as it can.
Compilation compile_for_ranges(const ir::Recording& recording, const ir::Trace& symbolic,
                               std::span<const std::int64_t> values, const Settings& settings);

/// Runs the passes in order, and verifies and dumps the graph after each.
passes::FoldedGraph optimize(ir::Graph graph, const passes::Tuning& tuning, std::string_view without_pass = {});

}  // namespace kiln::compiler
