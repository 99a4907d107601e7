# frozen_string_literal: true

# Under `rake arm:specs`, Ruby's program is a script that starts QEMU, which passes most system calls on, but not all.
module Qemu
  def self.active? = File.binread(RbConfig.ruby, 4096).match?(/\A#!.*qemu-aarch64/m)
end
