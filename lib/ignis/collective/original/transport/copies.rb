# frozen_string_literal: true

module Ignis
  module Collective
    module Transport
      # For the transports that copy. The engine takes the best link that the two pointers have.
      module Copies
        # Copies +size+ bytes in the order of +stream+, or at once without one. Returns nil.
        def copy_async(dst_buffer, src_buffer, size, stream = nil)
          Common.copy(Common.view(dst_buffer, size), Common.view(src_buffer, size), stream)
          nil
        end
      end
    end
  end
end
