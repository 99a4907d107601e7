# frozen_string_literal: true

module Precompiled
  # What a 64-bit little-endian shared library needs of the system that loads it.
  class Elf
    PT_LOAD = 1

    def initialize(path)
      @bytes = File.binread(path)
    end

    def machine = @bytes.unpack1("v", offset: 18)
    def glibc = @bytes.scan(/\0GLIBC_([\d.]+)(?=\0)/).flatten.map { Gem::Version.new(_1) }.max

    # A segment cannot be mapped where pages are larger than its alignment.
    def largest_page
      table, size, count = @bytes.unpack("@32 Q< @54 v v")
      segments = Array.new(count) { |index| @bytes.unpack("V x44 Q<", offset: table + (index * size)) }
      segments.filter_map { |type, alignment| alignment if type == PT_LOAD }.min
    end
  end
end
