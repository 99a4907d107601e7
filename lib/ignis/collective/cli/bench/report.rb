# frozen_string_literal: true

require "json"

module Ignis
  module Collective
    module CLI
      module Bench
        # Prints rows as they come: nccl-tests' table with the floor beside it, or JSON lines.
        class Report
          # Each column's key, heading, unit and width.
          COLUMNS = [
            [:size, "size", "(B)", 12], [:count, "count", "(elements)", 12], [:type, "type", "", 12],
            [:redop, "redop", "", 6], [:root, "root", "", 5], [:time_us, "time", "(us)", 11],
            [:algbw, "algbw", "(GB/s)", 9], [:busbw, "busbw", "(GB/s)", 9], [:wrong, "#wrong", "", 7],
            [:floor_us, "floor", "(us)", 11], [:floor_ratio, "time/floor", "", 11]
          ].freeze
          # The columns that a flag adds.
          EXTRAS = {
            each_call: [[:i_min_us, "i_min", "(us)", 11], [:i_p99_us, "i_p99", "(us)", 11],
                        [:i_max_us, "i_max", "(us)", 11]],
            memory: [[:reserved, "reserved", "(B)", 12]],
            timestamps: [[:timestamp, "timestamp", "", 19]]
          }.freeze

          def initialize(out, options)
            @out = out
            @options = options
            @json = options[:json]
            @columns = COLUMNS + EXTRAS.flat_map { |flag, columns| options[flag] == 1 ? columns : [] }
            @rows = []
          end

          def start(comm)
            ranks = @options.devices.tally.map do |device, count|
              "#{count} on #{device == :cpu ? "the host" : "GPU #{device} (#{Native.gpu_properties(device).first})"}"
            end
            ranks << "in #{comm.world_size} processes" if comm.world_size > 1
            @title = "#{@options.collective}, algorithm #{@options[:algorithm]}, ranks: #{ranks.join(", ")}"
            comment " #{@title}"
            comment " floor: one copy that reads and writes as many bytes, on the first rank's device"
            [1, 2].each { |line| comment cells(@columns.map { |column| column[line] }) }
          end

          def add(row)
            @rows << row
            @out.puts @json ? JSON.generate(row) : " #{cells(@columns.map { |key, *| text(row[key]) })}"
            @out.flush
          end

          def chart = Chart.new(@title, @rows).to_s
          def json = JSON.pretty_generate({ title: @title, results: @rows })

          # Returns whether every result was right.
          def finish
            checked = @rows.filter_map { |row| row[:wrong] }
            verdict = checked.sum.zero? ? "OK" : "FAILED"
            comment " Wrong values: #{checked.empty? ? "not checked" : "#{checked.sum} #{verdict}"}"
            comment " Avg bus bandwidth: #{text(@rows.sum { |row| row[:busbw] } / @rows.size)}"
            checked.sum.zero?
          end

          private

          def comment(line)
            @out.puts "##{line}" unless @json
          end

          def cells(texts) = texts.zip(@columns).map { |text, column| text.rjust(column.last) }.join(" ").rstrip

          def text(value) = value.is_a?(Float) ? format("%.2f", value) : (value || "N/A").to_s
        end
      end
    end
  end
end
