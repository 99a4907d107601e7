# frozen_string_literal: true

module Ignis
  module Collective
    module CLI
      module Run
        # Turns signals into something that a loop can wait for.
        class Signals
          CAUGHT = %w[INT TERM HUP QUIT USR1 USR2 TSTP CONT WINCH CHLD].freeze

          # An ignored SIGHUP, as under +nohup+, stays so.
          def self.catching
            reader, writer = IO.pipe
            before = CAUGHT.to_h do |name|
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

          # The signals that have come since the last time.
          def take
            text = io.read_nonblock(1 << 16, exception: false)
            names = text.is_a?(String) ? text.split : []
            # One is enough for any number of children.
            names.include?("CHLD") ? [*(names - ["CHLD"]), "CHLD"] : names
          end
        end
      end
    end
  end
end
