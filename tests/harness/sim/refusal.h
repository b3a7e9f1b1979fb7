#pragma once

#include <cerrno>
#include <string>
#include <system_error>

#include <gtest/gtest.h>

namespace verbsd::sim {

// Makes a call that may be refused with `error`. Returns the reason, which is empty if it was not.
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
