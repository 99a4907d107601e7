# frozen_string_literal: true

# Times the driver's copy of that many bytes from pinned host memory to GPU 0, and prints a line of JSON.
#
#   ruby bench/upload.rb BYTES

require "fiddle"
require "json"
require_relative "../lib/ignis-collective"

C = Ignis::Collective

def now = Process.clock_gettime(Process::CLOCK_MONOTONIC)

def driver(name, *arguments)
  types = arguments.map { Fiddle::TYPE_SIZE_T }
  status = Fiddle::Function.new(Fiddle.dlopen("libcuda.so.1")[name], types, Fiddle::TYPE_INT).call(*arguments)
  abort "#{name} failed with error #{status}" unless status.zero?
end

size = Integer(ARGV.first)
target = C::Buffer.empty(size, dtype: :uint8, device: 0)
source = Random.new(1).bytes(size)
C::DeviceManager.new.set_device!(0)
driver("cuMemHostRegister_v2", Fiddle::Pointer[source].to_i, size, 0)
seconds = Array.new(7) { now.then { |start| target.copy_from(source) && (now - start) } }
puts JSON.generate(size:, time_us: seconds.sort[3] * 1e6)
