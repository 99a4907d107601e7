# frozen_string_literal: true

module Ignis
  module Collective
    # Writes SVG.
    module Svg
      INK = "#333333"
      COLOURS = %w[#2f6fb3 #d9822b #3d9970 #8e5bb5 #c0392b #7a7a2e].freeze

      module_function

      def document(width, height, parts)
        content = [tag(:rect, width:, height:, fill: "white"), *parts].join("\n")
        "#{tag(:svg, "\n#{content}\n", xmlns: "http://www.w3.org/2000/svg", width:, height:, fill: INK, font_size: 12,
                                       viewBox: "0 0 #{width} #{height}", font_family: "sans-serif")}\n"
      end

      # +content+ is markup.
      def tag(name, content = nil, **attributes)
        pairs = attributes.compact.map do |key, value|
          " #{key.to_s.tr("_", "-")}=#{(value.is_a?(Float) ? value.round(1) : value).to_s.encode(xml: :attr)}"
        end
        content ? "<#{name}#{pairs.join}>#{content}</#{name}>" : "<#{name}#{pairs.join}/>"
      end

      def text(words, **attributes) = tag(:text, escape(words), **attributes)
      def escape(words) = words.to_s.gsub(/[[:cntrl:]\uFFFE\uFFFF]/, " ").encode(xml: :text)
    end
    private_constant :Svg
  end
end
