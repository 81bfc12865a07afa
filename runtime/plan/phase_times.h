#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>

namespace kiln::runtime {

/// The time that a wrapper has spent on getting ready to run. Many threads may add to it at once.
class PhaseTimes {
 public:
  enum class Phase : std::uint8_t { Trace, Optimise, Generate, Pack };

  /// Charges its own lifetime to a phase.
  class Span {
   public:
    Span(PhaseTimes& times, Phase phase) : total_(&times.seconds_.at(static_cast<std::size_t>(phase))) {}
    ~Span() { *total_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;

   private:
    std::atomic<double>* total_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  };

  /// As `Report::compile_seconds`.
  [[nodiscard]] std::map<std::string, double> by_name() const {
    return {{"trace", seconds_[0]}, {"optimise", seconds_[1]}, {"generate", seconds_[2]}, {"pack", seconds_[3]}};
  }

 private:
  std::array<std::atomic<double>, 4> seconds_{};
};

}  // namespace kiln::runtime
