# frozen_string_literal: true

# The RDMA device of the guest that bin/with-soft-roce boots.
module SoftRoce
  DEVICE, INTERFACE, ADDRESS = ENV.values_at("SPEC_RDMA_DEVICE", "SPEC_RDMA_INTERFACE", "SPEC_RDMA_ADDRESS")
  TRANSPORT = "rc_verbs/#{DEVICE}:1".freeze
  # The most data in one packet.
  MTU = 4096
  FEWER_BUFFERS = { "UCX_IB_RX_QUEUE_LEN" => "256", "UCX_IB_RX_BUFS_GROW" => "128", "UCX_IB_TX_BUFS_GROW" => "128" }.freeze

  module_function

  def present? = !DEVICE.nil?

  # For the processes of a Crew. On an emulated processor, RubyGems takes seconds to load, UCX as long to register its usual
  # number of buffers, and a link may seem silent.
  def variables
    return {} unless present?

    { "RUBYOPT" => "--disable-gems", "IGNIS_TOKEN" => "secret", "IGNIS_LINK_TIMEOUT" => "60", **FEWER_BUFFERS }
  end

  # What the device has sent so far, by its own count.
  def packets = Integer(File.read("/sys/class/infiniband/#{DEVICE}/ports/1/hw_counters/sent_pkts"))

  # The kernel carries TCP between the guest's own addresses over loopback. RDMA does not pass there.
  def tcp_bytes = Integer(File.read("/sys/class/net/lo/statistics/tx_bytes"))

  def with_port_down
    switch_port("down", /DOWN/)
    yield
  ensure
    switch_port("up", /ACTIVE/)
  end

  def switch_port(direction, state)
    system("ip", "link", "set", INTERFACE, direction, exception: true)
    Timeout.timeout(30) { sleep 0.05 until File.read("/sys/class/infiniband/#{DEVICE}/ports/1/state").match?(state) }
  end
end
