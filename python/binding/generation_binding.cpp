#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "python/binding/bindings.h"
#include "runtime/generate/decoder.h"
#include "runtime/generate/sampling.h"

namespace kiln::python {
namespace {

using generate::Decoder;
using generate::LanguageModel;
using serialize::Generation;

/// `run` takes a method's name and a list of tensors, and gives a sequence of tensors.
Decoder make_decoder(LanguageModel model, py::object run) {
  return {std::move(model), [run = std::move(run)](const std::string& method, const std::vector<at::Tensor>& inputs) {
            std::vector<at::Tensor> outputs;
            for (const py::handle output : run(method, wrap_all(inputs))) outputs.push_back(tensor_of(output));
            return outputs;
          }};
}

}  // namespace

void bind_generation(py::module_& module) {
  py::class_<Generation>(module, "Generation")
      .def(py::init())
      .def_readonly_static("STEP", &Generation::kStep)
      .def_readonly_static("BEGIN", &Generation::kBegin)
      .def_readonly_static("ENCODE", &Generation::kEncode)
      .def_readwrite("vocabulary", &Generation::vocabulary)
      .def_readwrite("cache_tensors", &Generation::cache_tensors)
      .def_readwrite("start_token", &Generation::start_token)
      .def_readwrite("stop_tokens", &Generation::stop_tokens)
      .def_readwrite("pad_token", &Generation::pad_token)
      .def_readwrite("min_new_tokens", &Generation::min_new_tokens)
      .def_readwrite("max_new_tokens", &Generation::max_new_tokens)
      .def_readwrite("max_length", &Generation::max_length)
      .def_readwrite("do_sample", &Generation::do_sample)
      .def_readwrite("temperature", &Generation::temperature)
      .def_readwrite("top_k", &Generation::top_k)
      .def_readwrite("top_p", &Generation::top_p)
      .def_readwrite("repetition_penalty", &Generation::repetition_penalty);

  py::class_<GenerationOptions>(module, "GenerationOptions")
      .def(py::init())
      .def_readwrite("max_new_tokens", &GenerationOptions::max_new_tokens)
      .def_readwrite("min_new_tokens", &GenerationOptions::min_new_tokens)
      .def_readwrite("do_sample", &GenerationOptions::do_sample)
      .def_readwrite("temperature", &GenerationOptions::temperature)
      .def_readwrite("top_k", &GenerationOptions::top_k)
      .def_readwrite("top_p", &GenerationOptions::top_p)
      .def_readwrite("repetition_penalty", &GenerationOptions::repetition_penalty)
      .def_readwrite("stop_tokens", &GenerationOptions::stop_tokens);

  py::class_<LanguageModel>(module, "LanguageModel").def(py::init([](const serialize::State& state) {
    return LanguageModel(state.name, state.generation, state.traces);
  }));
  py::class_<Decoder>(module, "Decoder").def(py::init(&make_decoder)).def("generate", &Decoder::generate);

  module.def("keep_top_p", [](py::handle scores, double top_p, std::int64_t fewest_kept) {
    return wrap(generate::keep_top_p(tensor_of(scores), top_p, fewest_kept));
  });
}

}  // namespace kiln::python
