# frozen_string_literal: true

require "json"
require "open3"

# Network namespaces that stand in for hosts. Each has veth links to switches in one more namespace, so nothing
# touches this machine's own network.
class Namespaces
  # Each link's name in a host, and its subnet.
  LINKS = { "front" => "10.77.1", "back" => "10.77.2" }.freeze

  def self.available?
    return @available if defined?(@available)

    @available = begin
      new(1).close && true
    rescue RuntimeError, SystemCallError
      false
    end
  end

  def initialize(count)
    @hub, *@hosts = ["hub", *0...count].map { "ignis-#{Process.pid}-#{object_id}-#{_1}" }
    [@hub, *@hosts].each { run("ip", "netns", "add", _1) }
    LINKS.each_key { ip(@hub, "link add #{_1} up type bridge") }
    count.times { |host| connect(host) }
  rescue RuntimeError
    close
    raise
  end

  def address(host, link = "front") = "#{LINKS.fetch(link)}.#{host + 1}"
  def prefix(host) = ["ip", "netns", "exec", @hosts.fetch(host)]
  def hub_prefix = ["ip", "netns", "exec", @hub]

  # Takes a host's link off its switch. Both ends stay up, so its packets just vanish.
  def cut(host, link = "front") = Crew.now.tap { ip(@hub, "link set #{link}#{host} nomaster") }
  def mend(host, link = "front") = ip(@hub, "link set #{link}#{host} master #{link}")
  def unplug(host) = Crew.now.tap { ip(@hosts[host], "link set front down") }
  def throttle(host, rate) = run(*prefix(host), *"tc qdisc add dev front root tbf rate #{rate} burst 256k latency 50ms".split)

  # Gives a host what Docker does: a fast interface that leads nowhere, with the same address on every host.
  def add_container_bridge(host)
    ["link add docker0 mtu 9000 up type veth peer name container", "link set container up", "address add 172.17.0.1/16 dev docker0"]
      .each { ip(@hosts[host], _1) }
  end

  # The bytes that a host has sent and received, by its link's own counters.
  def counters(host) = JSON.parse(ip(@hosts[host], "-j -s link show front")).first["stats64"].values_at("tx", "rx").map { _1["bytes"] }

  def close = [@hub, *@hosts].each { Open3.capture2e("ip", "netns", "delete", _1) }

  private

  def connect(host)
    ip(@hosts[host], "link set lo up")
    LINKS.each_key do |link|
      ip(@hub, "link add #{link}#{host} up master #{link} type veth peer name #{link} netns #{@hosts[host]}")
      ip(@hosts[host], "address add #{address(host, link)}/24 dev #{link}")
      ip(@hosts[host], "link set #{link} up")
    end
  end

  def ip(namespace, command) = run("ip", "-n", namespace, *command.split)

  def run(*command)
    output, status = Open3.capture2e(*command)
    status.success? ? output : raise("#{command.join(" ")} failed: #{output}")
  end
end
