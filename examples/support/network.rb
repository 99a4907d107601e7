# frozen_string_literal: true

require "digest/sha2"

# A classifier with one hidden layer, trained by gradient descent with momentum. Every copy starts alike.
class Network
  HIDDEN = 24
  RATE = 0.15
  MOMENTUM = 0.9

  def initialize(features, classes)
    random = Random.new(1)
    # A unit is its weights, then its bias.
    @hidden, @output = [[HIDDEN, features], [classes, HIDDEN]].map do |units, inputs|
      Array.new(units) { Array.new(inputs) { random.rand(-1.0..1.0) / Math.sqrt(inputs) } << 0.0 }
    end
    @velocity = Array.new(size, 0.0)
  end

  def size = (@hidden + @output).sum(&:size)

  # Equal only for weights with the same bits.
  def digest = Digest::SHA256.hexdigest((@hidden + @output).flatten.pack("d*"))[0, 16]

  # All that training changes, as numbers.
  def state = (@hidden + @output).flatten + @velocity

  def state=(numbers)
    rest = numbers.dup
    (@hidden + @output + [@velocity]).each { |list| list.replace(rest.shift(list.size)) }
  end

  def predict(inputs) = forward(inputs).last.each_with_index.max.last

  # The samples' summed cross-entropy and its gradient, both times +scale+.
  def loss_and_gradient(samples, scale)
    gradients = [@hidden, @output].map { |layer| layer.map { |unit| Array.new(unit.size, 0.0) } }
    loss = samples.sum { |inputs, label| backward(inputs, label, *gradients) }
    [loss * scale, gradients.flatten.map { |value| value * scale }]
  end

  def step(gradient)
    index = -1
    (@hidden + @output).each do |unit|
      unit.map! do |weight|
        index += 1
        weight - (RATE * (@velocity[index] = (MOMENTUM * @velocity[index]) + gradient[index]))
      end
    end
  end

  private

  # The hidden layer's outputs, and each class's probability.
  def forward(inputs)
    hidden = @hidden.map { |unit| Math.tanh(weigh(unit, inputs)) }
    scores = @output.map { |unit| weigh(unit, hidden) }
    odds = scores.map { |score| Math.exp(score - scores.max) }
    [hidden, odds.map { |odd| odd / odds.sum }]
  end

  # Adds one sample's gradient to the layers' sums, and returns its loss.
  def backward(inputs, label, hidden_sums, output_sums)
    hidden, chances = forward(inputs)
    errors = chances.map.with_index { |chance, index| index == label ? chance - 1 : chance }
    output_sums.zip(errors) { |sums, error| add_scaled(sums, hidden, error) }
    hidden.each_with_index do |value, index|
      error = @output.zip(errors).sum { |unit, above| unit[index] * above }
      add_scaled(hidden_sums[index], inputs, error * (1 - (value**2)))
    end
    -Math.log([chances[label], Float::MIN].max)
  end

  # The two inner loops use +while+, which is three times as fast as a block.
  def weigh(unit, inputs)
    sum = unit.last
    index = inputs.size
    sum += unit[index] * inputs[index] while (index -= 1) >= 0
    sum
  end

  def add_scaled(sums, inputs, factor)
    index = inputs.size
    sums[index] += factor
    sums[index] += factor * inputs[index] while (index -= 1) >= 0
  end
end
