#include "protocol/roce/bulk/pool.h"

namespace verbsd::roce::bulk {

Pool::BufferPtr Pool::Take(uint32_t& account) {
  if (account >= capacity_ - in_use_) return nullptr;
  if (free_.empty()) free_.push_back(std::make_unique<Buffer>());
  BufferPtr buffer(free_.back().release());
  free_.pop_back();
  buffer->pool = this;
  buffer->account = &account;
  ++account;
  ++in_use_;
  return buffer;
}

void Pool::ReturnToPool::operator()(Buffer* buffer) const {
  --*buffer->account;
  --buffer->pool->in_use_;
  auto& spare = buffer->pool->free_;
  spare.emplace_back(buffer);
  if (spare.size() > kSpareBuffers) spare.pop_back();
}

}  // namespace verbsd::roce::bulk
