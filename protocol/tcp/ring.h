#pragma once

#include <algorithm>
#include <utility>

#include <boost/circular_buffer.hpp>

namespace verbsd::tcp {

// A queue that starts with no memory and keeps what it has grown to, so steady use allocates none.
template <typename T>
class Ring : public boost::circular_buffer<T> {
 public:
  void Append(T value) {
    if (this->full()) this->set_capacity(std::max<size_t>(4, 2 * this->size()));
    this->push_back(std::move(value));
  }

  void ShrinkToFit() { this->set_capacity(this->size()); }
};

}  // namespace verbsd::tcp
