tcp_sources = files(
  'connection.cc',
  'connection_input.cc',
  'receiver.cc',
  'scoreboard.cc',
  'segment.cc',
  'sender.cc',
  'socket.cc',
  'stack.cc',
  'stream_buffer.cc',
)
