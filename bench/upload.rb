# frozen_string_literal: true

# Times the driver's copy of that many bytes from pinned host memory to GPU 0, and prints a line of JSON.
#
#   ruby bench/upload.rb BYTES

require "fiddle"
require "json"
require_relative "../lib/ignis/collective/cli"
require_relative "support/timing"

C = Ignis::Collective

size = Integer(ARGV.first)
target = C::Buffer.empty(size, dtype: :uint8, device: 0)
source = Random.new(1).bytes(size)
C::DeviceManager.new.set_device!(0)
C::CLI.const_get(:Bench)::Foreign.driver("cuMemHostRegister_v2", Fiddle::Pointer[source].to_i, size, 0)
puts JSON.generate(size:, time_us: Timing.microseconds(1) { target.copy_from(source) })
