#include "runtime/api/dynamic_sizes.h"

#include <ATen/ops/arange.h>
#include <kiln/error.h>

#include <algorithm>
#include <map>
#include <set>

#include "runtime/engine/replay.h"
#include "runtime/sizes/formulas.h"
#include "runtime/sizes/ranges.h"

namespace kiln::runtime {
namespace {

/// A value for each declared size.
using Point = ir::Shape;

/// These bound the traces that a model with many special cases gets. Its other sizes are refused.
constexpr int kMostFits = 8;
constexpr std::size_t kMostSingleSizes = 16;

std::int64_t size_at(std::span<const at::Tensor> example, const DynamicSize::Dim& place) {
  const bool exists = place.input < example.size() && example[place.input].defined() && place.dim >= 0 &&
                      place.dim < example[place.input].dim();
  return exists ? example[place.input].size(place.dim) : -1;
}

std::vector<at::Tensor> clones_of(std::span<const at::Tensor> tensors) {
  std::vector<at::Tensor> clones;
  for (const at::Tensor& tensor : tensors) clones.push_back(tensor.detach().clone());
  return clones;
}

/// In order. There are at most as many as a file can list.
std::vector<Point> points_of(const std::vector<DynamicSize>& sizes) {
  std::vector<Point> points(1);
  for (const DynamicSize& size : sizes) {
    for (const Point& start : std::exchange(points, {})) {
      for (std::int64_t value = size.min; value <= size.max && points.size() < ConfirmedSizes::kMost; ++value)
        points.emplace_back(start).push_back(value);
    }
  }
  return points;
}

/// The first few, where special cases are likeliest, then odd and even ones in turn at doubling distances, and the
/// last.
std::set<std::size_t> spread_below(std::size_t count) {
  std::set<std::size_t> places{count - 1};
  for (std::size_t place = 0; place < std::min<std::size_t>(count, 8); ++place) places.insert(place);
  bool is_odd = false;
  for (std::size_t size = 16; size < count; size *= 2, is_odd = !is_odd) places.insert(size - (is_odd ? 0 : 1));
  return places;
}

class Survey {
 public:
  using CallOn = c10::function_ref<std::unique_ptr<Call>(std::span<const at::Tensor>)>;

  Survey(Engine& engine, const DeclaredSizes& declared, CallOn call_on)
      : engine_(engine), declared_(declared), call_on_(call_on), left_(points_of(declared.sizes)) {
    for (std::size_t i = 0; i < declared.example.size(); ++i) {
      at::Tensor& largest = largest_.emplace_back(declared.example[i]);
      for_each_dim(i, [&](std::size_t s, std::int64_t d) {
        largest =
            largest.index_select(d, at::arange(std::ranges::max(left_, {}, [&](const Point& one) { return one[s]; })[s])
                                        .remainder(largest.size(d)));
      });
    }
  }

  void run() {
    // A layer that initialises itself from its first batch must get the user's own.
    static_cast<void>(engine_.dry_run(*call_on_(clones_of(declared_.example))));
    std::vector<Family> families;
    for (int fits = 0; fits < kMostFits && left_.size() > 1; ++fits) {
      std::optional<Family> family = fit_and_confirm(/*must_hold=*/declared_.is_batch && fits == 0);
      if (!family) break;
      families.push_back(std::move(*family));
    }
    if (families.empty() && left_.size() > kMostSingleSizes) refuse(left_.back(), last_reason_);
    for (Family& family : families)
      engine_.declare(*call_on_(inputs_at(family.example)), std::move(family.declaration));
    for (std::size_t i = 0; i < std::min(left_.size(), kMostSingleSizes); ++i) {
      if (probe(left_[i])) engine_.record_example(*call_on_(inputs_at(left_[i])));
    }
  }

 private:
  struct Run {
    Point point;
    BoundTrace trace;
    ir::Recording recording;
  };
  struct Family {
    Declaration declaration;
    Point example;
  };

  void for_each_dim(std::size_t input, c10::function_ref<void(std::size_t, std::int64_t)> visit) const {
    for (std::size_t s = 0; s < declared_.sizes.size(); ++s) {
      for (const DynamicSize::Dim& place : declared_.sizes[s].dims) {
        if (place.input == input) visit(s, place.dim);
      }
    }
  }

  /// Dense tensors, in which the example's elements repeat. What a run writes to them is taken back.
  [[nodiscard]] std::vector<at::Tensor> inputs_at(const Point& point) const {
    std::vector<at::Tensor> inputs;
    std::vector<ir::InputSpec> specs;
    for (std::size_t i = 0; i < largest_.size(); ++i) {
      at::Tensor& input = inputs.emplace_back(largest_[i]);
      for_each_dim(i, [&](std::size_t s, std::int64_t d) { input = input.narrow(d, 0, point[s]); });
      specs.push_back(resized_spec(spec_of(declared_.example[i]), input.sizes().vec()));
    }
    return restrided(inputs, specs);
  }

  /// Nothing where the model fails, or does what no trace can hold.
  std::optional<Run> probe(const Point& point) {
    try {
      const std::vector<at::Tensor> inputs = inputs_at(point);
      auto [trace, recording] = engine_.probe(*call_on_(inputs));
      return Run{point, std::move(trace), std::move(recording)};
    } catch (const c10::Error& error) {
      last_reason_ = std::string("it fails: ") + error.what_without_backtrace();
    } catch (const std::exception& error) {
      last_reason_ = error.what();
    }
    return std::nullopt;
  }

  [[noreturn]] void refuse(const Point& point, const std::string& reason) const {
    const std::string name = engine_.report().name;
    const DynamicSize& first = declared_.sizes.front();
    if (!declared_.is_batch)
      throw NotTraceable(
          c10::str(name, " cannot have these dynamic sizes: at sizes ", c10::IntArrayRef(point), ", ", reason, "."));
    throw NotTraceable(c10::str(name, " cannot have a dynamic batch from ", first.min, " to ", first.max,
                                ": at batch size ", point.front(), ", ", reason, "."));
  }

  /// The most runs that do the same, among a spread of the points that are left.
  std::vector<Run> commonest_runs(bool must_hold) {
    std::vector<std::vector<Run>> groups;
    std::set<std::size_t> places = spread_below(left_.size());
    // Without some from the middle, two sizes could seem to go together.
    for (std::size_t part = 1; part < 7 && declared_.sizes.size() > 1; ++part) places.insert(left_.size() * part / 7);
    for (const std::size_t place : places) {
      const bool is_required = must_hold && left_[place].front() != 1;
      std::optional<Run> run = probe(left_[place]);
      if (!run && is_required) refuse(left_[place], last_reason_);
      if (!run) continue;
      const auto group = std::ranges::find_if(groups, [&](const std::vector<Run>& one) {
        return departure(run->trace, one.front().trace).empty() &&
               integers_of(run->recording).size() == integers_of(one.front().recording).size();
      });
      const auto usual = std::ranges::find_if(groups, [](const auto& one) { return one.back().point.front() != 1; });
      if (usual != groups.end() && group != usual) {
        last_reason_ = departure(run->trace, usual->front().trace);
        if (last_reason_.empty()) last_reason_ = "a tensor has another number of dimensions";
        if (is_required) refuse(run->point, last_reason_);
      }
      (group == groups.end() ? groups.emplace_back() : *group).push_back(std::move(*run));
    }
    return groups.empty() ? std::vector<Run>() : std::move(*std::ranges::max_element(groups, {}, std::ranges::size));
  }

  static std::optional<Formulas> fit(std::span<const Run* const> runs) {
    std::vector<ir::Shape> integers;
    for (const Run* run : runs) integers.push_back(integers_of(run->recording));
    if (runs.empty()) return std::nullopt;
    return Formulas::fit(open_trace_of(runs.front()->recording), integers, Formulas::Symbols::InputSizes);
  }

  /// The runs at one value of a size may be special cases that differ from the others only in an integer.
  static std::optional<Formulas> fit_most(const std::vector<Run>& runs) {
    std::vector<const Run*> all;
    for (const Run& run : runs) all.insert(all.begin(), &run);
    if (auto formulas = fit(all)) return formulas;
    for (const Run& special : runs) {
      for (std::size_t s = 0; s < special.point.size(); ++s) {
        std::vector<const Run*> others = all;
        std::erase_if(others, [&](const Run* run) { return run->point[s] == special.point[s]; });
        if (auto formulas = fit(others)) return formulas;
      }
    }
    return std::nullopt;
  }

  /// Takes the points that it confirms out of those that are left.
  std::optional<Family> fit_and_confirm(bool must_hold) {
    const std::vector<Run> runs = commonest_runs(must_hold);
    const std::optional<Formulas> formulas = fit_most(runs);
    if (!formulas && runs.size() > 1) last_reason_ = "a size or an argument follows no formula that kiln can find";
    if (!formulas && must_hold && runs.size() > 1) refuse(runs.back().point, last_reason_);
    if (!formulas) return std::nullopt;

    Family family{{formulas->trace(), runs.back().trace.captures}};
    ir::Trace& trace = family.declaration.trace;
    ConfirmedSizes confirmed;
    std::map<ir::Shape, std::uint64_t> arrangements;
    std::erase_if(left_, [&](const Point& point) {
      const std::optional<Run> run = probe(point);
      if (!run || !departure(run->trace, runs.back().trace).empty()) return false;
      const ir::Shape integers = integers_of(run->recording);
      if (!formulas->explain(integers) || !is_instance_of(run->recording, trace, formulas->symbols_in(integers)))
        return false;
      // A file has one plan for each choice of sizes that are 1.
      ir::Shape ones = formulas->symbols_in(integers);
      for (std::int64_t& value : ones) value = value == 1 ? 1 : 0;
      const std::uint64_t arrangement = arrangement_of(run->recording);
      if (arrangements.try_emplace(ones, arrangement).first->second != arrangement) return false;
      confirmed.add(formulas->symbols_in(integers));
      if (family.example.empty() || distance_from_example(point) < distance_from_example(family.example))
        family.example = point;
      return true;
    });
    if (family.example.empty()) return std::nullopt;
    describe_symbols(trace, confirmed.list());
    return family;
  }

  [[nodiscard]] std::int64_t distance_from_example(const Point& point) const {
    std::int64_t distance = 0;
    for (std::size_t s = 0; s < point.size(); ++s)
      distance += std::abs(point[s] - size_at(declared_.example, declared_.sizes[s].dims.front()));
    return distance;
  }

  /// Gives them their names and ranges, and lists the confirmed values unless those fill the ranges.
  void describe_symbols(ir::Trace& trace, std::vector<ir::Shape> confirmed) const {
    for (const DynamicSize& size : declared_.sizes) {
      const ir::Expression& formula = trace.sizes[trace.inputs[size.dims.front().input]][size.dims.front().dim];
      if (formula.kind == ir::Expression::Kind::Symbol) trace.symbols[formula.value].name = size.name;
    }
    std::size_t combinations = 1;
    for (std::size_t s = 0; s < trace.symbols.size(); ++s) {
      const auto [lowest, highest] = std::ranges::minmax(confirmed, {}, [&](const ir::Shape& one) { return one[s]; });
      trace.symbols[s].lowest = lowest[s];
      trace.symbols[s].highest = highest[s];
      combinations *= highest[s] - lowest[s] + 1;
    }
    if (confirmed.size() != combinations) trace.confirmed = std::move(confirmed);
  }

  Engine& engine_;
  const DeclaredSizes& declared_;
  CallOn call_on_;
  /// The points that no trace serves yet.
  std::vector<Point> left_;
  std::vector<at::Tensor> largest_;
  std::string last_reason_;
};

}  // namespace

DeclaredSizes DeclaredSizes::of(std::span<const at::Tensor> example, std::vector<DynamicSize> sizes) {
  if (sizes.empty()) throw Error("declare_dynamic_sizes needs at least one size.");
  std::set<std::string> names;
  std::set<std::pair<std::size_t, std::int64_t>> places;
  double combinations = 1;
  for (const DynamicSize& size : sizes) {
    const auto require = [&](bool condition, const auto&... problem) {
      if (!condition) throw Error(c10::str("declare_dynamic_sizes: the size '", size.name, "' ", problem..., "."));
    };
    require(!size.name.empty() && names.insert(size.name).second, "needs a name of its own");
    require(1 <= size.min && size.min < size.max, "needs 1 <= min < max, but they are ", size.min, " and ", size.max);
    require(!size.dims.empty(), "lists no dimension");
    for (const DynamicSize::Dim& place : size.dims) {
      const std::int64_t actual = size_at(example, place);
      const std::string named = c10::str("lists dimension ", place.dim, " of input ", place.input, ", which ");
      require(actual >= 0, named, "the example lacks");
      require(places.emplace(place.input, place.dim).second, named, "is listed already");
      require(size.min <= actual && actual <= size.max, named, "is ", actual,
              " in the example and so outside its range");
      require(actual == size_at(example, size.dims.front()), named, "differs from its first in the example");
    }
    combinations *= static_cast<double>(size.max - size.min + 1);
  }
  if (combinations > ConfirmedSizes::kMost) {
    throw Error(c10::str("declare_dynamic_sizes follows the model at every combination of sizes, and at most at ",
                         ConfirmedSizes::kMost, ", but these ranges have ", combinations, ". Narrow them."));
  }
  return {clones_of(example), std::move(sizes)};
}

DeclaredSizes DeclaredSizes::of(std::span<const at::Tensor> example, const DynamicBatch& batch) {
  if (batch.min < 1 || batch.max <= batch.min || batch.max > ir::Symbol::kNoLimit) {
    throw Error(
        c10::str("declare_dynamic_batch needs 1 <= min < max, but they are ", batch.min, " and ", batch.max, "."));
  }
  const std::int64_t rows = size_at(example, {batch.inputs.empty() ? 0 : batch.inputs.front(), 0});
  if (rows < batch.min || rows > batch.max) {
    throw Error(c10::str("declare_dynamic_batch needs an example whose first dimension is from ", batch.min, " to ",
                         batch.max, "."));
  }
  for (const std::size_t i : batch.inputs) {
    if (size_at(example, {i, 0}) != rows)
      throw Error(c10::str("declare_dynamic_batch: the example's input ", i, " does not have ", rows, " rows."));
  }
  DynamicSize size{"batch", batch.min, batch.max};
  for (std::size_t i = 0; i < example.size(); ++i) {
    if (batch.inputs.empty() ? size_at(example, {i, 0}) == rows : std::ranges::count(batch.inputs, i) != 0)
      size.dims.push_back({i, 0});
  }
  return {clones_of(example), {std::move(size)}, /*is_batch=*/true};
}

void declare_sizes(Engine& engine, const DeclaredSizes& declared,
                   c10::function_ref<std::unique_ptr<Call>(std::span<const at::Tensor>)> call_on) {
  Survey(engine, declared, call_on).run();
}

}  // namespace kiln::runtime
