#include "compiler/codegen/vector_math.h"

#include <dlfcn.h>
#include <llvm/Analysis/VectorUtils.h>

#include <array>
#include <bit>
#include <limits>
#include <numbers>
#include <string>

#include "compiler/ir/internal_error.h"

namespace kiln::codegen {
namespace {

using llvm::Value;

// Minimax fits of the relative error (Lawson's iteration), from the constant term up.

/// (exp(r) - 1 - r) / r^2, for |r| <= ln(2) / 2.
constexpr std::array kExpTail{0.49999994, 0.166665211, 0.0416683853, 0.00836871658, 0.00138146686};
/// (log(1 + f) - f + f^2 / 2) / f^3, for 1 + f in [sqrt(1/2), sqrt(2)].
constexpr std::array kLogTail{0.333333313, -0.250008225, 0.200012267, -0.16623354,
                              0.142017424, -0.131602094, 0.127617046, -0.0763458833};
/// tanh(x) / x and erf(x) / x as ratios of polynomials in x^2, fitted up to where the function rounds to 1.
constexpr std::array kTanhAbove{1.0, 0.133797184, 0.00349403452, 2.05834804e-05, 1.33190712e-08};
constexpr std::array kTanhBelow{1.0, 0.467130333, 0.025871072, 0.000328309281, 7.76201887e-07};
constexpr std::array kErfAbove{1.12837911, 0.190407261, 0.0527488329, 0.00376565265, 0.000284883776, 2.05008428e-06};
constexpr std::array kErfBelow{1.0, 0.502076805, 0.114109449, 0.0149692874, 0.00116254471, 3.80917409e-05};

/// ln(2) in two parts. The first has so few bits that its product with an exponent is exact.
constexpr double kLn2High = 0.693145751953125;
constexpr double kLn2Low = std::numbers::ln2 - kLn2High;
constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;

class Float32Math {
 public:
  Float32Math(Builder& builder, llvm::Type* type)
      : b_(builder), type_(type), bits_type_(type->getWithNewType(builder.getInt32Ty())) {}

  Value* exp(Value* x) {
    // Where the result is 0, compute exp(0) and drop it: an underflow costs some CPUs a hundred cycles, and masked
    // attention is full of them.
    Value* vanishes = b_.CreateFCmpOLT(x, number(-103.98));
    x = b_.CreateSelect(vanishes, number(0), at_most(x, 89));

    // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    Value* shifted = fma(x, number(std::numbers::log2e), number(kRounder));
    Value* y = exp_of_rest(x, b_.CreateFSub(shifted, number(kRounder)));

    // Two factors, since 2^n itself may be subnormal or overflow where the result does not.
    Value* exponent =
        b_.CreateSub(to_bits(shifted), integer(std::bit_cast<std::int32_t>(kRounder) - 2 * kExponentBias));
    Value* half = b_.CreateLShr(exponent, 1);
    y = b_.CreateFMul(y, from_bits(b_.CreateShl(half, kMantissaBits)));
    y = b_.CreateFMul(y, from_bits(b_.CreateShl(b_.CreateSub(exponent, half), kMantissaBits)));
    return b_.CreateSelect(vanishes, number(0), y);
  }

  Value* decay(Value* x) {
    Value* vanishes = b_.CreateFCmpOLT(x, number(-87));
    x = b_.CreateSelect(vanishes, number(0), x);
    // The bias comes along in the low bits, which a shift then makes the exponent of 2^n.
    constexpr float kRounder = 0x1.8p23F + kExponentBias;
    Value* shifted = fma(x, number(std::numbers::log2e), number(kRounder));
    Value* y = exp_of_rest(x, b_.CreateFSub(shifted, number(kRounder)));
    return b_.CreateSelect(vanishes, number(0),
                           b_.CreateFMul(y, from_bits(b_.CreateShl(to_bits(shifted), kMantissaBits))));
  }

  Value* log(Value* x) {
    Value* subnormal = b_.CreateFCmpOLT(x, number(std::numeric_limits<float>::min()));
    Value* normal = b_.CreateSelect(subnormal, b_.CreateFMul(x, number(0x1p23)), x);
    Value* root_half = integer(std::bit_cast<std::int32_t>(std::numbers::sqrt2_v<float> / 2));
    Value* bits = b_.CreateSub(to_bits(normal), root_half);
    Value* e = b_.CreateSIToFP(b_.CreateAShr(bits, kMantissaBits), type_);
    e = b_.CreateFSub(e, b_.CreateSelect(subnormal, number(23), number(0)));
    Value* f =
        b_.CreateFSub(from_bits(b_.CreateAdd(b_.CreateAnd(bits, (1 << kMantissaBits) - 1), root_half)), number(1));

    Value* tail = b_.CreateFMul(fma(polynomial(f, kLogTail), f, number(-0.5)), b_.CreateFMul(f, f));
    Value* y = fma(e, number(kLn2High), b_.CreateFAdd(fma(e, number(kLn2Low), tail), f));

    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    y = b_.CreateSelect(b_.CreateFCmpOEQ(x, number(kInfinity)), x, y);
    y = b_.CreateSelect(b_.CreateFCmpOEQ(x, number(0)), number(-kInfinity), y);
    return b_.CreateSelect(b_.CreateFCmpULT(x, number(0)), llvm::ConstantFP::getNaN(type_), y);
  }

  /// An odd function that levels off at 1. By `limit` the fit has passed 1, so the result there is exactly 1.
  Value* saturating(Value* x, std::span<const double> above, std::span<const double> below, double limit) {
    x = within(x, limit);
    Value* square = b_.CreateFMul(x, x);
    return within(b_.CreateFDiv(b_.CreateFMul(x, polynomial(square, above)), polynomial(square, below)), 1);
  }

 private:
  Value* number(double value) { return llvm::ConstantFP::get(type_, value); }
  Value* integer(std::int32_t value) { return llvm::ConstantInt::getSigned(bits_type_, value); }
  Value* to_bits(Value* x) { return b_.CreateBitCast(x, bits_type_); }
  Value* from_bits(Value* x) { return b_.CreateBitCast(x, type_); }
  Value* fma(Value* x, Value* y, Value* z) { return b_.CreateIntrinsic(llvm::Intrinsic::fmuladd, {type_}, {x, y, z}); }

  /// exp(x) / 2^n.
  Value* exp_of_rest(Value* x, Value* n) {
    Value* r = fma(n, number(-kLn2Low), fma(n, number(-kLn2High), x));
    return b_.CreateFAdd(fma(polynomial(r, kExpTail), b_.CreateFMul(r, r), r), number(1));
  }

  // These two keep a NaN.
  Value* at_most(Value* x, double limit) {
    return b_.CreateSelect(b_.CreateFCmpOLT(number(limit), x), number(limit), x);
  }
  Value* within(Value* x, double limit) {
    return at_most(b_.CreateSelect(b_.CreateFCmpOLT(x, number(-limit)), number(-limit), x), limit);
  }

  Value* polynomial(Value* x, std::span<const double> coefficients) {
    Value* y = number(coefficients.back());
    for (std::size_t i = coefficients.size() - 1; i-- > 0;) y = fma(y, x, number(coefficients[i]));
    return y;
  }

  Builder& b_;
  llvm::Type* type_;
  llvm::Type* bits_type_;
};

Value* call_address(Builder& b, void* function, llvm::ArrayRef<Value*> arguments) {
  llvm::Type* type = arguments.front()->getType();
  auto* signature = llvm::FunctionType::get(type, llvm::SmallVector<llvm::Type*>(arguments.size(), type), false);
  Value* callee = b.CreateIntToPtr(b.getInt64(reinterpret_cast<std::uintptr_t>(function)), b.getPtrTy());
  llvm::CallInst* call = b.CreateCall(signature, callee, arguments);
  call->setDoesNotAccessMemory();
  return call;
}

Value* call_library(Builder& b, const ir::Target& target, const ir::ScalarOpTraits& op,
                    std::span<Value* const> operands) {
  llvm::Type* type = operands.front()->getType();
  const bool single = type->getScalarType()->isFloatTy();
  const auto width = static_cast<unsigned>(width_of(operands.front()));
  const auto lanes = static_cast<unsigned>(target.register_bytes / (single ? 4 : 8));
  const auto map_operands = [&](const auto& transform) {
    llvm::SmallVector<Value*> arguments;
    for (Value* operand : operands) arguments.push_back(transform(operand));
    return arguments;
  };

  const std::string name(op.name);
  const std::string sleef =
      "Sleef_" + name + (single ? "f" : "d") + std::to_string(lanes) + std::string(op.sleef_suffix);
  if (void* function = width % lanes == 0 ? dlsym(RTLD_DEFAULT, sleef.c_str()) : nullptr) {
    llvm::SmallVector<Value*> parts;
    for (unsigned first = 0; first < width; first += lanes) {
      const auto part = [&](Value* x) { return b.CreateShuffleVector(x, llvm::createSequentialMask(first, lanes, 0)); };
      parts.push_back(call_address(b, function, map_operands(part)));
    }
    return parts.size() == 1 ? parts.front() : llvm::concatenateVectors(b, parts);
  }

  void* function = dlsym(RTLD_DEFAULT, (name + (single ? "f" : "")).c_str());
  ir::check(function != nullptr, "the C math library is not loaded");
  if (width == 1) return call_address(b, function, llvm::ArrayRef(operands.data(), operands.size()));
  Value* result = llvm::PoisonValue::get(type);
  for (unsigned lane = 0; lane < width; ++lane) {
    const auto element = [&](Value* x) { return b.CreateExtractElement(x, lane); };
    result = b.CreateInsertElement(result, call_address(b, function, map_operands(element)), lane);
  }
  return result;
}

}  // namespace

Value* emit_math(Builder& builder, const ir::Target& target, ir::ScalarOp op, std::span<Value* const> operands) {
  Value* x = operands.front();
  if (x->getType()->getScalarType()->isFloatTy()) {
    Float32Math math(builder, x->getType());
    if (op == ir::ScalarOp::Exp) return math.exp(x);
    if (op == ir::ScalarOp::Decay) return math.decay(x);
    if (op == ir::ScalarOp::Log) return math.log(x);
    if (op == ir::ScalarOp::Tanh) return math.saturating(x, kTanhAbove, kTanhBelow, 11);
    if (op == ir::ScalarOp::Erf) return math.saturating(x, kErfAbove, kErfBelow, 5);
  }
  return call_library(builder, target, ir::traits(op == ir::ScalarOp::Decay ? ir::ScalarOp::Exp : op), operands);
}

}  // namespace kiln::codegen
