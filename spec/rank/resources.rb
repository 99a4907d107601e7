# frozen_string_literal: true

# What a process of a Crew holds of the system's resources.

require "fiddle"
require "ipaddr"
require "rbconfig"

# The addresses of the process's listening TCP sockets.
def listening_addresses
  own = Dir["/proc/self/fd/*"].filter_map { File.readlink(_1)[/socket:\[(\d+)/, 1] if File.symlink?(_1) }
  sockets = Dir["/proc/net/tcp{,6}"].flat_map { File.readlines(_1) }.map(&:split)
  listening = sockets.select { |fields| fields[3] == "0A" && own.include?(fields[9]) }
  listening.map { |fields| IPAddr.ntop(fields[1][/\h+/].scan(/.{8}/).map(&:hex).pack("L*")) }.uniq
end

# Runs the block with only that many file descriptors left to open.
def with_spare_descriptors(count)
  limits = Process.getrlimit(:NOFILE)
  # No finalizer may free more meanwhile.
  GC.start
  probes = Array.new(count + 1) { File.open(File::NULL) }
  Process.setrlimit(:NOFILE, probes.last.fileno, limits.last)
  probes.each(&:close)
  yield
ensure
  Process.setrlimit(:NOFILE, *limits)
end

# Gives a private mapping new pages of zeros, as an allocator may, by a system call that no hook in libc sees.
def discard_pages(pointer)
  madvise = { "x86_64" => 28, "aarch64" => 233 }.fetch(RbConfig::CONFIG["host_cpu"])
  dont_need = 4
  syscall = Fiddle::Function.new(Fiddle::Handle::DEFAULT["syscall"], [Fiddle::TYPE_LONG] * 4, Fiddle::TYPE_LONG)
  raise SystemCallError.new("madvise", Fiddle.last_error) unless syscall.call(madvise, pointer.to_i, pointer.size, dont_need).zero?
end

# Whole pages from malloc, which are never freed.
def heap_pages(bytes)
  page = 1 << 16
  Fiddle::Pointer.new((Fiddle.malloc(bytes + page) + page - 1) / page * page, bytes)
end
