#include "protocol/tcp/stream_buffer.h"

#include <algorithm>

namespace verbsd::tcp {

std::unique_ptr<Page> PagePool::Take() {
  if (spare_.empty()) return std::make_unique_for_overwrite<Page>();
  std::unique_ptr<Page> page = std::move(spare_.back());
  spare_.pop_back();
  return page;
}

void PagePool::Give(std::unique_ptr<Page> page) {
  if (page != nullptr && spare_.size() < kMaxSpare) spare_.push_back(std::move(page));
}

void StreamBuffer::Store(Seq at, Bytes bytes) {
  end_ = std::max(end_, at + std::ssize(bytes));
  for (size_t offset = at - base_; !bytes.empty();) {
    while (pages_.size() <= offset / kPageSize) pages_.Append(nullptr);
    std::unique_ptr<Page>& page = pages_[offset / kPageSize];
    if (page == nullptr) page = pool_->Take();
    const size_t size = std::min(bytes.size(), kPageSize - offset % kPageSize);
    std::copy_n(bytes.data(), size, page->data() + offset % kPageSize);
    bytes = bytes.subspan(size);
    offset += size;
  }
}

void StreamBuffer::Load(Seq at, MutableBytes out) const {
  for (size_t offset = at - base_; !out.empty();) {
    const size_t size = std::min(out.size(), kPageSize - offset % kPageSize);
    std::copy_n(pages_[offset / kPageSize]->data() + offset % kPageSize, size, out.data());
    out = out.subspan(size);
    offset += size;
  }
}

void StreamBuffer::ReleaseBefore(Seq seq) {
  const bool all = seq >= end_;
  while (!pages_.empty() && (all || seq - base_ >= Seq{kPageSize})) {
    pool_->Give(std::move(pages_.front()));
    pages_.pop_front();
    base_ += kPageSize;
  }
  if (all) base_ = end_ = seq;
}

}  // namespace verbsd::tcp
