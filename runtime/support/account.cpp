#include "runtime/support/account.h"

#include <algorithm>
#include <chrono>
#include <ctime>

namespace kiln::runtime {
namespace {

/// One part in so many of all time may go to tracing and compiling.
constexpr std::int64_t kTimeForEachDebt = 16;
/// The debt up to which a guess is made, in nanoseconds. Better stakes get a multiple of it.
constexpr std::int64_t kCreditForGuesses = 350'000'000;
/// About what eager spends on an op besides its arithmetic, in nanoseconds.
constexpr std::int64_t kDispatchingAnOp = 2000;

thread_local std::int64_t thread_models_own_time = 0;

/// Waiting for a lock or for a core costs the program nothing that it would not have paid anyway.
std::int64_t thread_time() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

}  // namespace

std::int64_t Account::now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Account::add_debt(std::int64_t nanoseconds) {
  paid_off_at_ = std::max(paid_off_at_.load(), now()) + nanoseconds * kTimeForEachDebt;
}

bool Account::allows(Stake stake, std::int64_t ops) const {
  const std::int64_t debt = std::max<std::int64_t>(paid_off_at_ - now(), 0) / kTimeForEachDebt;
  if (stake == Stake::Guess) {
    const std::int64_t cost = compiling_time_ / std::max<std::int64_t>(ops_compiled_, 1) * ops;
    // No one guess may use up the credit.
    return debt + 2 * cost <= kCreditForGuesses;
  }
  // The first compilation of a large model must not stand in the way of the one that it needs next.
  const std::int64_t credit = std::max(kCreditForGuesses, largest_expense_.load());
  return debt <= credit * (stake == Stake::Recurring ? 2 : 4);
}

Account::Expense::Expense(Account& account, Loan* loan, std::int64_t ops)
    : account_(&account), loan_(loan), ops_(ops), start_(thread_time() - thread_models_own_time) {}

Account::Expense::~Expense() {
  const std::int64_t cost = thread_time() - thread_models_own_time - start_;
  account_->add_debt(cost);
  if (loan_ != nullptr) *loan_ += cost;
  if (ops_ > 0) account_->compiling_time_ += cost;
  account_->ops_compiled_ += ops_;
  if (cost > account_->largest_expense_) account_->largest_expense_ = cost;
}

Account::ModelsOwn::ModelsOwn() : start_(thread_time()) {}

Account::ModelsOwn::~ModelsOwn() { thread_models_own_time += thread_time() - start_; }

/// Eager's time is not known, and it is seldom less than one and a half times a plan's.
void Account::Saving::credit() const {
  const std::int64_t saved = (now() - start_) / 2 + ops_ * kDispatchingAnOp;
  *loan_ -= saved;
  account_->add_debt(-saved);
}

}  // namespace kiln::runtime
