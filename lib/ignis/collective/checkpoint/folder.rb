# frozen_string_literal: true

module Ignis
  module Collective
    module Checkpoint
      # A checkpoint's folder. Each save fills a new folder within it, and then renames a small pointer file into place.
      # The pointer has the format's version, the name of that folder, and the checksum of the manifest there.
      class Folder
        FORMAT = "ignis-collective checkpoint"
        VERSION = 1
        POINTER = "checkpoint.json"
        MANIFEST = "manifest.json"
        SAVE = /\Asave-\h{16}\z/
        OTHERS_WEIGHTS = /\.(safetensors|pth|ckpt|distcp)\z|(model|checkpoint).*\.(pt|bin)\z/
        LARGEST_POINTER = 4096

        attr_reader :path

        def initialize(path)
          @path = File.expand_path(path)
        end

        def file(save, name) = File.join(path, File.basename(save), File.basename(name))

        # The text of the pointer, or nil if nothing has been saved.
        def pointer_text
          File.binread(File.join(path, POINTER), LARGEST_POINTER) || ""
        rescue Errno::ENOENT
          check_unused if File.directory?(path)
        rescue Errno::ENOTDIR
          raise CheckpointError, "#{path} is a file, but a checkpoint is a folder. Checkpoint.read reads safetensors."
        end

        # The name of the save that a pointer names, and its manifest.
        def follow(text)
          pointer = parse_pointer(text)
          manifest = file(pointer["save"].to_s, MANIFEST)
          contents = File.binread(manifest)
          raise CheckpointError, "#{manifest} is damaged" unless Zlib.crc32(contents) == pointer["crc32"]

          [pointer["save"], JsonValue.load(contents, false)]
        end

        # Makes room for a new save, and returns its name. Another program's pointer is not overwritten.
        def begin_save
          FileUtils.mkdir_p(path)
          parse_pointer(pointer_text) if File.exist?(File.join(path, POINTER))
          saves.each { |save| remove(save) unless finished?(save) }
          "save-#{Random.urandom(8).unpack1("H*")}".tap { |save| Dir.mkdir(File.join(path, save)) }
        end

        # The pointer is written first, so a save that has a manifest and no pointer has once been the checkpoint.
        def commit(save, manifest)
          contents = JsonValue.dump(manifest)
          pointer = { format: FORMAT, version: VERSION, save:, crc32: Zlib.crc32(contents) }
          write(file(save, POINTER), JsonValue.dump(pointer))
          write(file(save, MANIFEST), contents)
          [File.join(path, save), path, File.dirname(path)].each { |folder| sync(folder) }
          File.rename(file(save, POINTER), File.join(path, POINTER))
          sync(path)
          remove_saves(except: save)
        end

        def abandon(save) = (remove(save) unless finished?(save))

        private

        def saves = Dir.children(path).grep(SAVE)
        def finished?(save) = File.exist?(file(save, MANIFEST)) && !File.exist?(file(save, POINTER))
        def remove_saves(except:) = (saves - [except]).each { |save| remove(save) }

        # The manifest goes first, so that what a kill leaves does not look finished.
        def remove(save) = FileUtils.rm_rf([file(save, MANIFEST), File.join(path, save)])

        def write(name, contents) = File.open(name, "wb") { |file| file.write(contents) && file.fsync }

        def sync(folder)
          File.open(folder, &:fsync)
        rescue Errno::EINVAL, Errno::EACCES
          nil # Some file systems cannot, and a parent may not be readable.
        end

        def check_unused
          raise CheckpointError, "#{path} has lost its #{POINTER}" if saves.any? { |save| finished?(save) }

          foreign = Dir.children(path).map(&:scrub).grep(OTHERS_WEIGHTS).min or return
          raise CheckpointError, "#{path} has #{foreign} but no #{POINTER}, so it is not a folder that " \
                                 "Checkpoint.save has made. Checkpoint.read reads safetensors."
        end

        def parse_pointer(text)
          pointer = JsonValue.load(text, false)
          raise JSON::ParserError unless pointer.is_a?(Hash) && pointer["format"] == FORMAT
          return pointer if pointer["version"] == VERSION

          raise CheckpointError, "#{path} has a checkpoint of version #{pointer["version"].inspect}, but this " \
                                 "ignis-collective reads version #{VERSION}. Upgrade the gem."
        rescue JSON::ParserError, EncodingError
          raise CheckpointError, "#{File.join(path, POINTER)} is damaged, or is another program's"
        end
      end
      private_constant :Folder
    end
  end
end
