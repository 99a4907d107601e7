# frozen_string_literal: true

require_relative "../svg"

module Ignis
  module Collective
    class Plan
      # Draws a plan as a timeline. A rank has a lane, with a row for each thread block. A move is a box, with an arrow
      # for each transfer from or to another rank. A tick stands for the signals and waits before it.
      class Picture
        LEFT = 64
        TOP = 36
        UNIT = 112
        BOX = 76
        ROW = 24
        GAP = 22
        LABELS = { "put_packets" => "put pkt", "read_put_packets" => "relay pkt", "copy_packets" => "pack",
                   "unpack_packets" => "unpack" }.freeze
        ARROWHEAD = Svg.tag(:marker, Svg.tag(:path, d: "M0 0L7 3L0 6z"),
                            id: "head", markerWidth: 7, markerHeight: 6, refX: 7, refY: 3, orient: "auto")

        def initialize(plan, events)
          @plan = plan
          @moves, @syncs = events.partition { |event| event[:from] }
          @rows = Array.new(plan.ranks) { {} }
          events.each { |event| @rows[event[:rank]].then { |rows| rows[event[:tb]] ||= rows.size } }
          @tops = @rows.each_with_object([TOP]) { |rows, tops| tops << (tops.last + lane_height(rows) + GAP) }
        end

        def to_s
          ticks = @syncs.group_by { |event| event.values_at(:rank, :tb, :time) }.values
          parts = [Svg.tag(:defs, ARROWHEAD), Svg.text(@plan, x: 8, y: 20, font_size: 14),
                   *@rows.each_index.map { lane(_1) }, *@moves.flat_map { arrows(_1) }, *@moves.map { box(_1) },
                   *ticks.map { tick(_1) }]
          Svg.document(width, @tops.last - 10, parts)
        end

        private

        def width = @width ||= [LEFT + (((@moves.map { _1[:time] }.max || 0) + 1) * UNIT) + 44, 420].max
        def lane_height(rows) = ([rows.size, 1].max * ROW) + 4
        def middle(rank) = @tops[rank] + (lane_height(@rows[rank]) / 2)
        def corner(event) = [LEFT + 24 + (event[:time] * UNIT), @tops[event[:rank]] + 4 + (row_of(event) * ROW)]
        def row_of(event) = @rows[event[:rank]][event[:tb]]
        def title(events) = Svg.tag(:title, Svg.escape(events.map { Listing.describe(_1) }.join("; ")))

        def lane(rank)
          Svg.tag(:rect, x: LEFT, y: @tops[rank], width: width - LEFT - 8, height: lane_height(@rows[rank]),
                         fill: "#eef1f5") + Svg.text("rank #{rank}", x: 8, y: middle(rank) + 4)
        end

        def box(event)
          x, y = corner(event)
          colour = Svg::COLOURS[event[:from].size > 1 ? 1 : 0]
          index = [*event[:to], *event[:packets], *event[:from]].min_by { |_, buffer, _| buffer }.last
          label = Svg.text("#{LABELS.fetch(event[:verb], event[:verb])} #{index}",
                           x: x + (BOX / 2), y: y + 14, fill: "white", text_anchor: "middle")
          Svg.tag(:g, title([event]) + Svg.tag(:rect, x:, y:, width: BOX, height: ROW - 4, rx: 3, fill: colour) + label)
        end

        def tick(events)
          x, y = corner(events.first)
          Svg.tag(:rect, title(events), x: x - 5, y:, width: 2, height: ROW - 4, fill: "#999999")
        end

        def arrows(event)
          x, y = corner(event)
          y += (ROW / 2) - 2
          from, to = [event[:from], [*event[:to], *event[:packets]]].map { _1.map(&:first).uniq - [event[:rank]] }
          from.map { |rank| arrow([x - 30, middle(rank)], [x, y]) } +
            to.map { |rank| arrow([x + BOX, y], [x + UNIT - 6, middle(rank)]) }
        end

        def arrow(from, to)
          Svg.tag(:line, x1: from[0], y1: from[1], x2: to[0], y2: to[1], stroke: Svg::INK, marker_end: "url(#head)")
        end
      end
    end
  end
end
