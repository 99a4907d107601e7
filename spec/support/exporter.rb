# frozen_string_literal: true

# Exports FFI memory through Ruby's MemoryView protocol, as a C extension would.
class Exporter
  # rb_memory_view_t
  class View < FFI::Struct
    layout :obj, :ulong, :data, :pointer, :byte_size, :ssize_t, :readonly, :bool, :format, :pointer,
           :item_size, :ssize_t, :components, :pointer, :length, :size_t, :ndim, :ssize_t, :shape, :pointer,
           :strides, :pointer, :sub_offsets, :pointer, :private_data, :pointer
  end

  CALLBACKS = [
    FFI::Function.new(:int, %i[ulong pointer]) { |object, view| Fiddle.dlunwrap(object).export(object, View.new(view)) },
    FFI::Function.new(:int, %i[ulong pointer]) { |object, _view| Fiddle.dlunwrap(object).release },
    FFI::Function.new(:int, %i[ulong]) { 1 }
  ].freeze
  ENTRY = FFI::MemoryPointer.new(:uint64, 3).write_array_of_uint64(CALLBACKS.map(&:to_i))
  register = Fiddle::Handle::DEFAULT["rb_memory_view_register"]
  Fiddle::Function.new(register, [Fiddle::TYPE_UINTPTR_T] * 2, Fiddle::TYPE_CHAR, need_gvl: true)
                  .call(Fiddle.dlwrap(self), ENTRY.address)

  attr_reader :open_views

  def initialize(numbers, format:, shape: nil, strides: nil, readonly: false)
    @directive = format || "f"
    binary = numbers.pack("#{@directive}*")
    @memory = FFI::MemoryPointer.new(binary.bytesize).put_bytes(0, binary)
    longs = ->(list) { list && FFI::MemoryPointer.new(:int64, list.size).write_array_of_int64(list) }
    @fields = { data: @memory, byte_size: binary.bytesize, readonly:, ndim: shape&.size || 1,
                format: format && FFI::MemoryPointer.from_string(format), shape: longs[shape], strides: longs[strides],
                item_size: format ? binary.bytesize / numbers.size : 1, sub_offsets: nil, components: nil, length: 0 }
    @open_views = 0
  end

  def to_a = @memory.read_bytes(@memory.size).unpack("#{@directive}*")

  def export(object, view)
    view[:obj] = object
    @fields.each { |name, value| view[name] = value }
    @open_views += 1
    1
  end

  def release
    @open_views -= 1
    1
  end
end
