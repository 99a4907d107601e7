# frozen_string_literal: true

require_relative "../../svg"

module Ignis
  module Collective
    module CLI
      module Bench
        # Plots time and bandwidth against size, on logarithmic axes. The floor is dashed.
        class Chart
          WIDTH = 340
          HEIGHT = 240
          TOP = 60
          PANELS = { "time (us)" => ->(_size, time_us) { time_us },
                     "bandwidth (GB/s)" => ->(size, time_us) { size / time_us / 1e3 } }.freeze

          def initialize(title, rows)
            @title = title
            @rows = rows.select { |row| row[:size].positive? }.sort_by { |row| row[:size] }
            @series = @rows.group_by { |row| (row.values_at(:type, :redop, :root) - [:none, -1]).join(" ") }
            @sizes = decades(@rows.map { |row| row[:size] }, 4)
          end

          def to_s
            panels = PANELS.each_with_index.flat_map { |(name, value), index| panel(name, value, 56 + (index * 410)) }
            legend = [*@series.keys, "floor (dashed)"].each_with_index.map { |name, index| key(name, index) }
            height = TOP + HEIGHT + 72 + (@series.size / 5 * 18)
            Svg.document(836, height, [Svg.text(@title, x: 8, y: 20, font_size: 14), *panels, *legend])
          end

          private

          # The powers of +base+ that the values lie between.
          def decades(values, base)
            low, high = (values.empty? ? [1] : values).minmax.map { |value| Math.log(value, base).round(6) }
            low.floor..[high.ceil, low.floor + 1].max
          end

          def share(value, base, range) = (Math.log(value, base) - range.begin) / (range.end - range.begin)
          def colour(index) = Svg::COLOURS[index % Svg::COLOURS.size]

          def key(name, index)
            row, column = index.divmod(5)
            Svg.text(name, x: 56 + (column * 150), y: TOP + HEIGHT + 58 + (row * 18),
                           fill: index < @series.size ? colour(index) : Svg::INK)
          end

          def panel(name, value, left)
            curves = @series.values.product(%i[time_us floor_us]).map do |rows, key|
              rows.map { |row| [row[:size], value.call(row[:size], [row[key], 0.01].max)] }
            end
            range = decades(curves.flatten(1).map(&:last), 10)
            [Svg.text(name, x: left, y: TOP - 10), *size_axis(left), *value_axis(left, range),
             *curves.each_with_index.map { |points, index| curve(points, index, left, range) }]
          end

          def curve(points, index, left, range)
            points = points.map do |size, value|
              [left + (share(size, 4, @sizes) * WIDTH), TOP + ((1 - share(value, 10, range)) * HEIGHT)]
            end
            style = { stroke: colour(index / 2), fill: index.odd? ? "white" : colour(index / 2) }
            Svg.tag(:polyline, points: points.flatten.map { _1.round(1) }.join(" "), **style, fill: "none",
                               stroke_width: index.odd? ? 1 : 2, stroke_dasharray: ("4 3" if index.odd?)) +
              points.map { |cx, cy| Svg.tag(:circle, cx:, cy:, r: 2.5, **style) }.join
          end

          def size_axis(left)
            labels = @sizes.step((@sizes.size / 11) + 1).map do |power|
              x = left + (share(4**power, 4, @sizes) * WIDTH)
              label = "#{4**(power % 5)}#{" KMGTP"[power / 5]}".strip
              grid(x, TOP, x, TOP + HEIGHT) + Svg.text(label, x:, y: TOP + HEIGHT + 16, text_anchor: "middle")
            end
            [*labels, Svg.text("size (bytes)", x: left + (WIDTH / 2), y: TOP + HEIGHT + 34, text_anchor: "middle")]
          end

          def value_axis(left, range)
            range.map do |power|
              y = TOP + ((1 - share(10.0**power, 10, range)) * HEIGHT)
              label = Svg.text(format("%g", 10.0**power), x: left - 6, y: y + 4, text_anchor: "end")
              grid(left, y, left + WIDTH, y) + label
            end
          end

          def grid(*ends) = Svg.tag(:line, **%i[x1 y1 x2 y2].zip(ends).to_h, stroke: "#dddddd")
        end
      end
    end
  end
end
