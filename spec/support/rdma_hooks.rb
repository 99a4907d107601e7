# frozen_string_literal: true

require_relative "soft_roce"

RSpec.configure do |config|
  config.before(:example, :rdma) { skip "needs the guest with Soft-RoCE of `rake rdma:check`" unless SoftRoce.present? }

  # In the guest, an example whose processes have a host each must also have used the RDMA device.
  config.around(:example, :hosts) do |example|
    next example.run unless SoftRoce.present? && example.metadata[:mode]&.per_host == 1

    before = SoftRoce.packets
    example.run
    raise "the RDMA device has sent nothing" if SoftRoce.packets == before
  end
end
