# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # Turns signals into something that a loop can wait for.
        class Signals
          FORWARDED = %w[INT TERM HUP QUIT USR1 USR2 TSTP CONT].freeze

          # An ignored SIGHUP, as under +nohup+, stays so.
          def self.catching
            reader, writer = IO.pipe
            before = [*FORWARDED, "CHLD"].to_h do |name|
              [name, trap(name) { writer.write_nonblock("#{name} ", exception: false) }]
            end
            trap("HUP", "IGNORE") if before["HUP"] == "IGNORE"
            yield new(reader)
          ensure
            before&.each { |name, handler| trap(name, handler) }
            [reader, writer].each { |pipe| pipe&.close }
          end

          attr_reader :io

          def initialize(io)
            @io = io
          end

          # The signals to forward that have come since the last time.
          def take
            text = io.read_nonblock(1 << 16, exception: false)
            text.is_a?(String) ? text.split - ["CHLD"] : []
          end
        end
      end
    end
  end
end
