#include "protocol/iwarp/closer.h"

namespace verbsd::iwarp {

Closer::Closer(Time now, std::unique_ptr<ByteStream> stream, Scratch& scratch,
               PortCounters& counters, const NegotiatedParams& negotiated)
    : remains_{.reader{*stream, scratch, negotiated.receiving},
               .writer{*stream, scratch, counters, negotiated.sending, {}},
               .guard = SiwGuard(negotiated)},
      give_up_(now + negotiated.options.timeout) {
  remains_.stream = std::move(stream);
  if (!negotiated.may_probe) return;
  if (negotiated.rtr) remains_.writer.AddEmptyWrite();
  remains_.guard.Open(now, remains_.writer);
}

bool Closer::Run(Time now) {
  using enum ByteStream::Condition;
  auto& [stream, reader, writer, guard, terminate, shut_down] = remains_;
  read_again_ = Discard() != 0 ? now : kNever;
  if (stream->condition() == kBroken || now >= give_up_) return false;

  if (stream->condition() == kEnded) guard.Disarm();
  if (terminate.empty()) guard.Close(now, writer);
  guard.OnDeadline(now, writer, /*between_messages=*/true);
  if (!guard.is_waiting() && !terminate.empty()) {
    constexpr auto kOpcode = wire::RdmapOpcode::kTerminate;
    writer.Add({.opcode = kOpcode, .msn = writer.NextMsn(kOpcode)}, terminate);
    terminate.clear();
    guard.Disarm();
  }
  writer.Flush();
  if (!guard.is_waiting() && !writer.has_backlog() && !std::exchange(shut_down, true)) {
    stream->Shutdown();
  }
  return stream->condition() == kOpen || !shut_down;
}

// Only the guard cares what the FPDUs are, and it cannot find its response behind a broken one.
size_t Closer::Discard() {
  FpduReader& reader = remains_.reader;
  if (!is_waiting() && !remains_.guard.is_armed()) return reader.Discard();
  size_t count = reader.BeginTurn(Scratch::kBytesPerTurn);
  wire::Fpdu fpdu = reader.Peek();
  for (; fpdu.status == wire::Fpdu::Status::kGood; fpdu = reader.Peek()) {
    if (const auto segment = wire::ParseSegment(fpdu.ulpdu)) remains_.guard.Take(*segment);
    reader.Pop(fpdu);
    count += fpdu.size;
  }
  reader.EndTurn();
  if (fpdu.status == wire::Fpdu::Status::kIncomplete) return count;
  remains_.guard.Disarm();
  return count + reader.Discard();
}

}  // namespace verbsd::iwarp
