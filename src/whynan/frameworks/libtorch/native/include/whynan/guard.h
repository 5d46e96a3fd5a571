// Watch a libtorch program from inside, where `whynan run` cannot preload a library. Link the CMake target
// `whynan::whynan`, and make a guard at the top of `main`.
#pragma once

namespace whynan {

// While it lives, findings go to stderr. A NaN that is about to reach the weights ends the program with status 3.
class Guard {
 public:
  Guard();
  ~Guard();
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;
};

}  // namespace whynan
