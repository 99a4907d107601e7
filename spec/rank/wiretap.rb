# frozen_string_literal: true

require "socket"

# Takes the place of the switch between two hosts of Namespaces, for a process in their hub. It records every TCP payload, and changes
# one on request. Frames keep their offload headers, so no checksum needs mending.
class Wiretap
  ALL_PROTOCOLS = 3
  SOL_PACKET = 263
  OPTIONS = { offload_header: 15, ignore_outgoing: 23 }.freeze
  IP_START = 10 + 14

  # The payloads from each host.
  attr_reader :payloads

  def initialize
    @payloads = [[], []]
    sockets = [0, 1].map { open_port("front#{_1}") }
    [0, 1].each { |from| Thread.new { loop { sockets[1 - from].send(pass(from, sockets[from].recv(1 << 17)), 0) } } }
  end

  # The block gets each payload from host 0 and those before it, until it returns another in its place.
  def change_one(&change) = (@change = change).then { nil }

  def flip_last_bit(&wanted) = change_one { |payload| payload[..-2] + (payload[-1].ord ^ 1).chr if wanted.call(payload) }

  # Gives the next payload of at least that many bytes the end of the last such one.
  def replay(bytes)
    change_one { |payload, earlier| payload[...-bytes] + earlier.reverse.find { _1.size >= bytes }[-bytes..] if payload.size >= bytes }
  end

  private

  def open_port(name)
    Socket.new(Socket::AF_PACKET, :RAW).tap do |socket|
      OPTIONS.each_value { socket.setsockopt(SOL_PACKET, _1, 1) }
      socket.setsockopt(:SOCKET, :RCVBUF, 1 << 24)
      index = Socket.getifaddrs.find { _1.name == name }.ifindex
      socket.bind([Socket::AF_PACKET, ALL_PROTOCOLS, index].pack("S n i x12"))
    end
  end

  def pass(from, frame)
    return frame unless frame[IP_START - 2, 2] == "\x08\0" && frame.getbyte(IP_START + 9) == Socket::IPPROTO_TCP

    tcp = IP_START + (4 * (frame.getbyte(IP_START) & 15))
    start = tcp + (4 * (frame.getbyte(tcp + 12) >> 4))
    payload = frame[start..]
    changed = @change&.call(payload, @payloads[0]) if from.zero? && !payload.empty?
    @change = nil if changed
    @payloads[from] << payload
    frame[0, start] + (changed || payload)
  end
end
