#pragma once

#include <atomic>
#include <cstdint>

namespace kiln::runtime {

/// Decides from measured times whether a wrapper may trace or compile once more.
///
/// The time that tracing and compiling take is a debt. What plans save pays it off, and so does a small share of all
/// the time that passes. A program that gains nothing therefore loses at most a fixed sum and that share. Many threads
/// may use it at once, and an update that they lose between them does no harm.
class Account {
 public:
  /// How likely some work is to be repaid.
  enum class Stake : std::uint8_t {
    /// It is for a call that has not come before.
    Guess,
    Recurring,
    /// It makes one plan for sizes that keep changing.
    AllSizes,
  };

  /// What one plan has yet to repay, in nanoseconds.
  using Loan = std::atomic<std::int64_t>;

  /// Charges its own lifetime, but for the `ModelsOwn` times within it.
  class Expense {
   public:
    /// Both outlive it. `ops` is the length of what is compiled, if anything is.
    explicit Expense(Account& account, Loan* loan = nullptr, std::int64_t ops = 0);
    ~Expense();
    Expense(const Expense&) = delete;
    Expense& operator=(const Expense&) = delete;

   private:
    Account* account_;
    Loan* loan_;
    std::int64_t ops_;
    std::int64_t start_;
  };

  /// Marks the time of ops that the call would have run anyway. It does not nest.
  class ModelsOwn {
   public:
    ModelsOwn();
    ~ModelsOwn();
    ModelsOwn(const ModelsOwn&) = delete;
    ModelsOwn& operator=(const ModelsOwn&) = delete;

   private:
    std::int64_t start_;
  };

  /// Credits what a run of a plan saves, until the plan's loan is repaid.
  class Saving {
   public:
    Saving(Account& account, Loan& loan, std::int64_t ops)
        : account_(&account), loan_(&loan), ops_(ops), start_(loan.load(std::memory_order_relaxed) > 0 ? now() : 0) {}
    ~Saving() {
      if (start_ != 0) credit();
    }
    Saving(const Saving&) = delete;
    Saving& operator=(const Saving&) = delete;

   private:
    void credit() const;

    Account* account_;
    Loan* loan_;
    std::int64_t ops_;
    std::int64_t start_;
  };

  /// For compiling so many ops, or with none, for tracing.
  [[nodiscard]] bool allows(Stake stake, std::int64_t ops = 0) const;
  void forgive() { paid_off_at_ = 0; }

 private:
  static std::int64_t now();
  void add_debt(std::int64_t nanoseconds);

  /// When the debt will be gone if only time pays it, in nanoseconds.
  std::atomic<std::int64_t> paid_off_at_ = 0;
  std::atomic<std::int64_t> largest_expense_ = 0;
  /// Over all compilations.
  std::atomic<std::int64_t> compiling_time_ = 0;
  std::atomic<std::int64_t> ops_compiled_ = 0;
};

}  // namespace kiln::runtime
