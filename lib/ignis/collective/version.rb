# frozen_string_literal: true

module Ignis
  module Collective
    VERSION = "0.1.0"
  end
end
