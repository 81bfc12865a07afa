#include <pybind11/stl.h>

#include <sstream>

#include "python/binding/bindings.h"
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
}

}  // namespace kiln::python
