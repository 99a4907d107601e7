# frozen_string_literal: true

# The arithmetic that the gem promises, in plain Ruby and from the formats' definitions.
module Reference
  # A binary floating-point format.
  Format = Struct.new(:exponent_bits, :fraction_bits, :largest, :saturates) do
    def bias = (1 << (exponent_bits - 1)) - 1
    def sign_bit = 1 << (exponent_bits + fraction_bits)

    def round(number)
      return number if number.nan? || number.zero?

      size = number.infinite? ? number.abs : nearest(number.abs)
      size = saturates ? largest : Float::INFINITY if size > largest
      number.negative? ? -size : size
    end

    def decode(code)
      exponent, fraction = (code & (sign_bit - 1)).divmod(1 << fraction_bits)
      size = Math.ldexp(fraction + (exponent.zero? ? 0 : 1 << fraction_bits), [exponent, 1].max - bias - fraction_bits)
      size = fraction.zero? ? Float::INFINITY : Float::NAN if size > largest
      code.anybits?(sign_bit) ? -size : size
    end

    def nearest(size)
      last_place = [Math.frexp(size).last - 1, 1 - bias].max - fraction_bits
      Math.ldexp(Math.ldexp(size, -last_place).to_r.round(half: :even), last_place)
    end
  end

  FLOATS = {
    float64: Format.new(11, 52, Float::MAX, false),
    float32: Format.new(8, 23, Math.ldexp((2**24) - 1, 104), false),
    float16: Format.new(5, 10, 65_504.0, false),
    bfloat16: Format.new(8, 7, Math.ldexp(255, 120), false),
    float8_e4m3: Format.new(4, 3, 448.0, true),
    float8_e5m2: Format.new(5, 2, 57_344.0, true)
  }.freeze
  INTEGERS = %i[int64 int32 int16 int8 uint64 uint32 uint16 uint8].freeze
  DTYPES = (FLOATS.keys + INTEGERS).freeze
  OPS = %i[sum prod min max avg].freeze

  module_function

  def bits(dtype) = dtype[/\d+/].to_i
  def directive(dtype) = { 8 => "C*", 16 => "S*", 32 => "L*", 64 => "Q*" }.fetch(bits(dtype))
  def pack(codes, dtype) = codes.pack(directive(dtype))
  def unpack(binary, dtype) = binary.unpack(directive(dtype)).map { |code| decode(code, dtype) }

  def decode(code, dtype) = FLOATS.key?(dtype) ? FLOATS[dtype].decode(code) : wrap(code, dtype)

  def wrap(integer, dtype)
    offset = dtype.start_with?("u") ? 0 : 1 << (bits(dtype) - 1)
    ((integer + offset) % (1 << bits(dtype))) - offset
  end

  # One element of every rank, folded in rank order in the accumulator.
  def fold(numbers, dtype, op, scale = 1.0)
    return fold_integers(numbers, dtype, op) unless FLOATS.key?(dtype)

    wide = FLOATS[dtype == :float64 ? :float64 : :float32]
    result = numbers.inject { |sum, number| wide.round(combine(sum, number, op)) }
    result = wide.round(result / numbers.size) if op == :avg
    FLOATS[dtype].round(wide.round(result * wide.round(scale)))
  end

  def fold_integers(numbers, dtype, op)
    return Rational(numbers.sum, numbers.size).truncate if op == :avg

    wrap(op == :prod ? numbers.inject(:*) : numbers.public_send(op), dtype)
  end

  def combine(one, other, op)
    return one * other if op == :prod
    return one + other unless %i[min max].include?(op)
    return Float::NAN if one.nan? || other.nan?

    [one, other].public_send(:"#{op}_by") { |number| [number, 1 / number] }
  end

  def reduce(rows, dtype, op, scale = 1.0) = rows.transpose.map { |numbers| fold(numbers, dtype, op, scale) }

  # Numbers in a form in which NaN equals NaN, and -0.0 differs from 0.0.
  def exact(numbers) = numbers.map(&:to_s)

  # Bit patterns for one rank: wholly random ones, then floats near each other, then extremes.
  def codes(dtype, random)
    top = 1 << (bits(dtype) - 1)
    near_one = FLOATS[dtype]&.then { |format| [(format.bias - 2) << format.fraction_bits, 4 << format.fraction_bits] }
    base, spread = near_one || [0, 9]
    extremes = [0, top, 1, top + 1, 2, top - 1, (2 * top) - 1, top - 2]
    Array.new(40) { random.rand(2 * top) } +
      Array.new(60) { base + random.rand(spread) + (top * random.rand(2)) } +
      Array.new(50) { extremes.sample(random:) } + extremes
  end
end
