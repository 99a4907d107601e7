# frozen_string_literal: true

require "json"
require "stringio"
require_relative "../../lib/ignis/collective/cli"

# Runs the ignis-collective command in this process.
module Command
  # The exit status, the output and the errors.
  def run(line)
    out, err = Array.new(2) { StringIO.new }
    [C::CLI.run(line.split, out:, err:), out.string, err.string]
  end
end
