# frozen_string_literal: true

module Ignis
  module Collective
    class Plan
      # Draws a plan as text: time runs down, and each rank has a column. A move takes one unit of time.
      class Listing
        WIDTH = 160
        BUFFERS = { "input" => "in", "output" => "out", "scratch" => "tmp" }.freeze

        # Such as "get tmp[0] <- 1:in[0]", where 1 is another rank.
        def self.describe(event)
          return "#{event[:verb]} #{event.values_at(:peer, :semaphore, :barrier).join}" unless event[:from]

          targets, sources = [[*event[:to], *event[:packets]], event[:from]].map { |list| chunks(event, list) }
          share = event[:share]&.then { |index, blocks| " (share #{index} of #{blocks})" }
          "#{event[:verb]} #{targets.join(", ")} <- #{sources.join(" + ")}#{share}"
        end

        def self.chunks(event, list)
          list.map do |rank, buffer, index|
            last = "..#{index + event[:count] - 1}" if event[:count] > 1
            "#{"#{rank}:" if rank != event[:rank]}#{BUFFERS[buffer]}[#{index}#{last}]"
          end
        end

        def initialize(plan, events)
          @plan = plan
          has_blocks = events.any? { |event| event[:tb].positive? }
          @columns = Array.new(plan.ranks) { |rank| { "time" => ["rank #{rank}"] } }
          events.each do |event|
            text = "#{"tb#{event[:tb]} " if has_blocks}#{Listing.describe(event)}"
            (@columns[event[:rank]][event[:time]] ||= []) << text
          end
          @width = @columns.flat_map(&:values).flatten.map(&:size).max + 3
        end

        def to_s = "#{[@plan, *@columns.each_slice([WIDTH / @width, 1].max).map { table(_1) }].join("\n\n")}\n"

        private

        def table(columns)
          ["time", *columns.flat_map(&:keys).grep(Integer).uniq.sort].flat_map do |time|
            rows(time, columns.map { |column| column.fetch(time, []) })
          end.join("\n")
        end

        def rows(time, cells)
          Array.new(cells.map(&:size).max) do |row|
            "#{(time if row.zero?).to_s.rjust(4)}   #{cells.map { |cell| cell[row].to_s.ljust(@width) }.join}".rstrip
          end
        end
      end
    end
  end
end
