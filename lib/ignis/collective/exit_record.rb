# frozen_string_literal: true

require_relative "launcher_env"

module Ignis
  module Collective
    # A file in memory that the launcher shares with its ranks. It starts with 16 bits a rank: its place in the order of
    # exits. From LOSSES on, each rank has a bit for every rank because of which its last start failed. Then comes a
    # page a local rank, for the error through which another rank has made it fail. The page's last four bytes have the
    # rank's generation: 0 until it is a member of the job, and then 1 plus the number of shrinks and grows so far.
    class ExitRecord
      PAGE = 1024
      GENERATION = PAGE - 4
      LOSSES = 2 * Native::MAX_RANKS
      LOSS_BYTES = Native::MAX_RANKS / 8
      COMPLAINTS = LOSSES + (LOSS_BYTES * Native::MAX_RANKS)

      class << self
        # A rank calls this as its start begins. If it dies from now on, it is itself the cause, whatever an earlier
        # start has lost. That loss is replaced and not erased, since it also shows that this start is a retry.
        def note_beginning(path, rank)
          edit(path) { |file| write_loss(file, rank, [rank]) if read_loss(file, rank).any? }
        end

        # A rank calls this once its start has ended. +lost+ is empty after a success.
        def note_end(path, rank, lost)
          edit(path) { |file| write_loss(file, rank, lost) }
          note_membership(path, 0) if lost.empty?
        end

        # A rank calls this for each group that it is a member of, with the number of changes that have led to that.
        def note_membership(path, changes)
          edit(path) { |file| file.pwrite([changes + 1].pack("L<"), page(LauncherEnv.joining_local_rank) + GENERATION) }
        end

        def page(local_rank) = COMPLAINTS + (PAGE * local_rank)

        def read_loss(file, rank)
          bits = file.pread(LOSS_BYTES, LOSSES + (LOSS_BYTES * rank)).unpack1("b*")
          (0...bits.size).select { |lost| bits[lost] == "1" }
        end

        def write_loss(file, rank, lost)
          bits = lost.each_with_object("0" * Native::MAX_RANKS) { |one, all| all[one] = "1" }
          file.pwrite([bits].pack("b*"), LOSSES + (LOSS_BYTES * rank))
        end

        private

        def edit(path, &)
          File.open(path, "r+b", &)
        rescue SystemCallError, EOFError
          nil # The launcher has gone, or is out of this process's reach.
        end
      end

      # +ranks+ are this node's.
      def initialize(ranks)
        @ranks = ranks
        @exited = {}
        @file = File.for_fd(Native.memory_file, "r+b")
        @file.truncate(ExitRecord.page(ranks.size))
      end

      def path = "/proc/#{Process.pid}/fd/#{@file.fileno}"

      # +lost+ is for a rank of another node, which cannot write here itself.
      def add(rank, lost = [])
        return if @exited.key?(rank)

        @exited[rank] = true
        ExitRecord.write_loss(@file, rank, lost) if lost.any?
        @file.pwrite([@exited.size].pack("S<"), 2 * rank)
      end

      # Empty unless the rank's last start has failed.
      def lost_by(rank) = ExitRecord.read_loss(@file, rank)

      # Nil unless the rank has failed because of another.
      def complaint_of(rank) = @file.pread(GENERATION, page_of(rank))[/\A[^\0\n]+/n]

      def generation_of(rank) = @file.pread(4, page_of(rank) + GENERATION).unpack1("L<")

      # For a new process in the rank's place.
      def clear(rank) = @file.pwrite("\0" * PAGE, page_of(rank))

      def close = @file.close

      private

      def page_of(rank) = ExitRecord.page(rank - @ranks.first)
    end
    private_constant :ExitRecord
  end
end
