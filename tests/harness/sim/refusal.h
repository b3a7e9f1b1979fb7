#pragma once

#include <cerrno>
#include <string>
#include <system_error>

#include <gtest/gtest.h>

namespace verbsd::sim {

// Runs a call that may throw `error`. Returns the exception's reason, or "" if the call succeeded.
std::string RefusalOf(auto call, int error = EINVAL) {
  try {
    call();
    return "";
  } catch (const std::system_error& refusal) {
    EXPECT_EQ(refusal.code().value(), error);
    const std::string text = refusal.what();
    return text.substr(0, text.rfind(": " + refusal.code().message()));
  }
}

}  // namespace verbsd::sim
