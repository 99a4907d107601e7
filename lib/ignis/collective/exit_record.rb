# frozen_string_literal: true

module Ignis
  module Collective
    # A file in memory that the launcher shares with its ranks. It starts with a byte a rank: its place in the order of
    # exits. From LOSSES on, 64 bits a rank mark the ranks because of which its last start failed. Then comes a page a
    # local rank, for the error through which another rank has made it fail.
    class ExitRecord
      PAGE = 1024
      LOSSES = 512

      class << self
        # A rank calls this as its start begins. If it dies from now on, it is itself the cause, whatever an earlier
        # start has lost. That loss is replaced and not erased, since it also shows that this start is a retry.
        def note_beginning(path, rank)
          edit(path) { |file| write_loss(file, rank, [rank]) if read_loss(file, rank).any? }
        end

        # A rank calls this once its start has ended. +lost+ is empty after a success.
        def note_end(path, rank, lost) = edit(path) { |file| write_loss(file, rank, lost) }

        def read_loss(file, rank)
          bits = file.pread(8, LOSSES + (8 * rank)).unpack1("Q<")
          (0...bits.bit_length).select { |lost| bits[lost] == 1 }
        end

        def write_loss(file, rank, lost) = file.pwrite([lost.sum { 1 << _1 }].pack("Q<"), LOSSES + (8 * rank))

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
        @exited = []
        @file = File.for_fd(Native.memory_file, "r+b")
        @file.truncate(PAGE * (ranks.size + 1))
      end

      def path = "/proc/#{Process.pid}/fd/#{@file.fileno}"

      # +lost+ is for a rank of another node, which cannot write here itself.
      def add(rank, lost = [])
        return if @exited.include?(rank)

        @exited << rank
        ExitRecord.write_loss(@file, rank, lost) if lost.any?
        @file.pwrite(@exited.size.chr, rank)
      end

      # Empty unless the rank's last start has failed.
      def lost_by(rank) = ExitRecord.read_loss(@file, rank)

      # Nil unless the rank has failed because of another.
      def complaint_of(rank) = @file.pread(PAGE, PAGE * (rank - @ranks.first + 1))[/\A[^\0\n]+/n]

      def close = @file.close
    end
    private_constant :ExitRecord
  end
end
