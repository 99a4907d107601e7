# frozen_string_literal: true

module Ignis
  module Collective
    class Communicator
      # Tells the other processes of a call that raises before it reaches the engine, so that they do not wait
      # for it. It wraps each method, since a wrong keyword raises before the method's body starts. Only a
      # communicator of several processes has it.
      module Refusals
        %i[all_reduce all_reduce_async all_reduce_many reduce reduce_scatter broadcast broadcast! all_gather all_to_all
           gather scatter barrier split].each do |name|
          module_eval <<~RUBY, __FILE__, __LINE__ + 1
            def #{name}(...)          # def reduce(...)
              super                   #   super
            rescue StandardError => e #   ...
              refuse(e)
            end
          RUBY
        end

        def exchange(*, **options)
          super
        rescue StandardError => e
          refuse(e, local_ranks.zip([options[:to]].flatten))
        end

        def send_recv(*, **options)
          super
        rescue StandardError => e
          refuse(e, [options.values_at(:src_rank, :dst_rank)])
        end

        private

        # Behind calls that are under way, a send joins their queue, where it can overtake a receive.
        def send_tensor(tensor, *rest, **options)
          return super if !@engine.busy? || options[:async] || options[:stream]

          super(tensor, *rest, **options, async: true).value
        rescue StandardError => e
          refuse(e, [[options[:src_rank] || local_ranks.first, options[:dest_rank]]])
        end

        # +sends+ are the pairs of ranks between which the call was to send, unless it is a collective.
        def refuse(error, sends = nil)
          valid = sends&.select { |pair| pair.all? { |rank| rank.is_a?(Integer) && rank.between?(0, size - 1) } }
          reason = error.message.to_s.encode(Encoding::UTF_8, invalid: :replace, undef: :replace).scrub
          @engine.refuse(error, reason, valid)
          raise error
        end
      end
      private_constant :Refusals
    end
  end
end
