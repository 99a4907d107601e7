# frozen_string_literal: true

require "ipaddr"
require "socket"

module Ignis
  module Collective
    module CLI
      class Check
        # Takes out of a text what tells whose machine it is, or would let anyone join its jobs. Errors and libraries
        # may print any of that.
        module Redaction
          PATTERNS = {
            # A file's own name says what it is, and a folder's may be a user's.
            %r{(?<![\w.>])/[^\s:'"`,;()]*/(?=[\w-]+\.(?:rb|rs|so|c)\b)} => "<path>/",
            %r{(?<![\w.>])/[\w.][^\s:'"`,;()]*} => "<path>",
            /\b(?:GPU-|MIG-)?\h{8}(?:-\h{4}){3}-\h{12}\b|\bGPU-\h{16}\b/ => "<uuid>",
            /\b\h{32,}\b/ => "<secret>",
            # An interface may be named for its hardware address.
            /\b\h\h(?::\h\h){5}\b(?!:\h)|\b(?:enx|wlx)\h{12}\b/ => "<address>",
            /\b\d{1,3}(?:\.\d{1,3}){3}\b/ => "<address>"
          }.freeze
          MAYBE_IPV6 = /(?<![\w:])\h*:\h*:[\h:]*\h(?!\w)/
          SECRETS = %w[IGNIS_TOKEN IGNIS_JOB IGNIS_MASTER MASTER_ADDR].freeze

          class << self
            def of(text)
              text = words.inject(text) { |rest, word| rest.gsub(/(?<!\w)#{Regexp.escape(word)}(?!\w)/, "<private>") }
              text = text.gsub(MAYBE_IPV6) { |found| ipv6?(found) ? "<address>" : found }
              PATTERNS.inject(text) { |rest, (pattern, replacement)| rest.gsub(pattern, replacement) }
            end

            private

            def words
              host = Socket.gethostname
              all = [*ENV.values_at(*SECRETS), host, host[/[^.]*/]].compact.reject(&:empty?)
              all.map { |word| word.dup.force_encoding(Encoding::UTF_8).scrub }
            end

            def ipv6?(text)
              IPAddr.new(text).ipv6?
            rescue IPAddr::Error
              false
            end
          end
        end
      end
    end
  end
end
