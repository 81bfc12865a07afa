#include <pybind11/stl.h>

#include <sstream>

#include "python/binding/bindings.h"
#include "python/binding/dispatcher.h"
#include "python/binding/torch_bridge.h"
#include "runtime/api/measure_precision.h"
#include "runtime/api/profile_calls.h"
#include "runtime/support/decimals.h"

namespace kiln::python {

void bind_profile(pybind11::module_& module) {
  using Step = Profile::Step;
  pybind11::class_<Profile> profile(module, "Profile", "Where the time of a call goes. It prints for a person.");
  pybind11::class_<Step>(profile, "Step")
      .def_readonly("ops", &Step::ops)
      .def_readonly("generated", &Step::generated)
      .def_readonly("seconds", &Step::seconds)
      .def_readonly("flops", &Step::flops)
      .def_property_readonly("gflops_per_second", &Step::gflops_per_second)
      .def("__repr__", [](const Step& step) {
        return "<" + step.ops + ": " + runtime::with_decimals(step.seconds * 1e6, 1) + " us>";
      });
  profile.def_readonly("calls", &Profile::calls)
      .def_readonly("seconds", &Profile::seconds)
      .def_readonly("steps", &Profile::steps)
      .def_property_readonly("generated_share", &Profile::generated_share)
      .def("__repr__", [](const Profile& self) { return (std::ostringstream() << self).str(); });
  module.def("profile_calls", [](const pybind11::function& call) { return runtime::profile_calls([&] { call(); }); });

  using Layer = PrecisionError::Layer;
  pybind11::class_<PrecisionError> error(module, "PrecisionError",
                                         "What a lower precision does to a call's results. It prints for a person.");
  pybind11::class_<Layer>(error, "Layer")
      .def_readonly("name", &Layer::name)
      .def_readonly("relative", &Layer::relative)
      .def("__repr__", [](const Layer& self) { return c10::str(self.name, ": ", self.relative); });
  error.def_readonly("relative", &PrecisionError::relative)
      .def_readonly("largest", &PrecisionError::largest)
      .def_readonly("layers", &PrecisionError::layers)
      .def("__repr__", [](const PrecisionError& self) { return (std::ostringstream() << self).str(); });
  module.def("measure_precision", [](Dispatcher& host, const pybind11::function& call) {
    return runtime::measure_precision(host.engine(), [&] {
      std::vector<at::Tensor> results;
      for (const pybind11::handle result : call()) results.push_back(tensor_of(result));
      return results;
    });
  });
}

}  // namespace kiln::python
