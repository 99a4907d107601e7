# frozen_string_literal: true

require "json"

module Ignis
  module Collective
    module CLI
      class Tune
        # A tuning file. New entries replace those for the same ranks and collective, and the others stay.
        class Store
          EMPTY = { "format" => "ignis-collective-tuning", "version" => 1, "entries" => [] }.freeze

          # Finds fault with the file before anything is timed.
          def initialize(path)
            @path = File.exist?(path) ? File.realpath(path) : path
            read
            return if File.writable?(File.dirname(@path)) && File.directory?(File.dirname(@path))

            raise ArgumentError, "cannot write #{path}: its folder is missing or read-only"
          end

          def save(entries)
            file = read
            identity = ->(entry) { entry.values_at("arrangement", "collective") }
            kept = file["entries"].reject { |entry| entries.map(&identity).include?(identity.call(entry)) }
            draft = "#{@path}.#{Process.pid}.tmp"
            File.write(draft, "#{JSON.pretty_generate(file.merge("entries" => kept + entries))}\n")
            File.rename(draft, @path)
          end

          private

          def read
            return EMPTY if !File.exist?(@path) || (File.file?(@path) && File.empty?(@path))

            fault = Native.tuning_fault(@path)
            raise ArgumentError, "#{@path} is left alone, since it #{fault}. Give another --output." if fault

            JSON.parse(File.read(@path, mode: "r:bom|utf-8"))
          end
        end
      end
    end
  end
end
