#include "runtime/engine/shape_advice.h"

#include <set>

#include "runtime/sizes/ranges.h"

namespace kiln::runtime {

void ShapeAdvice::note_new_shape(const std::string& name, Call& call, const Store::Version& version, bool gives_up) {
  constexpr std::size_t kManyShapes = 8;
  if (told_of_ranges_.load(std::memory_order_relaxed)) return;
  std::set<std::vector<ir::Shape>> others;
  for (const EntryPtr& entry : version.entries) {
    const ir::GuardedTrace& guarded = *entry->trace.guarded;
    if (!fits_but_for_shapes(guarded.signature, call)) continue;
    if (entry->trace.has_symbols()) return;
    if (!entry->planned() || takes_shapes_of(guarded, call.inputs())) continue;
    std::vector<ir::Shape> shapes;
    shapes.reserve(guarded.signature.inputs.size());
    for (const ir::InputSpec& spec : guarded.signature.inputs) shapes.push_back(spec.sizes);
    others.insert(std::move(shapes));
  }
  if (others.size() < (gives_up ? 2 : kManyShapes) || told_of_ranges_.exchange(true)) return;
  call.warn("kiln compiles " + name +
            " anew for each shape of its inputs. To serve a range of sizes with one plan, pass dynamic_shapes to "
            "kiln.compile (in C++, call declare_dynamic_batch).");
}

void ShapeAdvice::note_outdated_ranges(const std::string& name, Call& call) {
  if (told_of_change_.exchange(true)) return;
  call.warn(name +
            " has changed since its dynamic sizes were declared, so kiln compiles it anew for each shape. Call "
            "kiln.reset, or compile it with dynamic_shapes again (in C++, call declare_dynamic_batch).");
}

}  // namespace kiln::runtime
