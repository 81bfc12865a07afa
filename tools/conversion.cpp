#include "tools/conversion.h"

#include <kiln/error.h>

#include <iomanip>
#include <sstream>

#include "compiler/ir/dtype.h"
#include "serialize/support/text.h"

namespace kiln::tools {

bool is_same_kind(at::ScalarType first, at::ScalarType second) {
  return at::canCast(first, second) && at::canCast(second, first);
}

at::Tensor convert_input(const at::Tensor& tensor, at::ScalarType dtype, const std::string& name) {
  if (tensor.scalar_type() == dtype) return tensor;
  at::Tensor converted = tensor.to(dtype);
  // ATen can compare neither the wider unsigned types nor 8-bit floats. A wrapped integer differs as a double too.
  const at::ScalarType wide = tensor.is_complex() ? at::kComplexDouble : at::kDouble;
  const at::Tensor before = tensor.to(wide);
  const at::Tensor after = converted.to(wide);
  const bool is_integer = at::isIntegralType(dtype, /*includeBool=*/false);
  const at::Tensor lost = before.masked_select(is_integer ? before.ne(after) : before.isfinite().ne(after.isfinite()));
  if (lost.numel() == 0) return converted;
  std::ostringstream message;
  message << "the input " << serialize::in_quotes(name) << " holds " << std::setprecision(is_integer ? 20 : 6)
          << (tensor.is_complex() ? lost[0].abs() : lost[0]).item<double>() << ", which does not fit the model's "
          << ir::name_of(static_cast<ir::DType>(dtype));
  throw InputMismatch(message.str());
}

}  // namespace kiln::tools
