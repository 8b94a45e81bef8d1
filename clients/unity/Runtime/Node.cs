using System;
using System.Collections.Generic;
using System.Threading;

namespace Peerloom
{
    /// <summary>Null and zero stand for the defaults.</summary>
    public sealed class NodeOptions
    {
        /// <summary>Required: the path of the network.json that ships with the game.</summary>
        public string Network;
        /// <summary>Required: the path of peerloom-micro. In development, "peerloom" finds the command.</summary>
        public string Sidecar;
        /// <summary>A folder of the player's. By default, one in the user's application data.</summary>
        public string Home;
        /// <summary>Up to 128 characters that every sample carries.</summary>
        public string Build;
        /// <summary>Whether the player has agreed.</summary>
        public bool Consent;
        /// <summary>Room for samples that are not sealed yet: 512 MiB.</summary>
        public ulong SpoolBytes;
        /// <summary>Room for shards that are not acknowledged yet: 128 MiB.</summary>
        public ulong OutboxBytes;
        /// <summary>How long samples wait to be sealed: 20 s.</summary>
        public uint SealAfterMs;
    }

    /// <summary>
    /// The game's end of a Peerloom network. Any thread may use it. It closes by itself when the game quits or its
    /// scripts are reloaded. Scripts still run after that, so calls on a closed node do nothing and give Dropped.
    /// </summary>
    public sealed unsafe class Node : IDisposable
    {
        // The library's threads and its lock on the home outlive managed code, so no node may be left to the collector.
        static readonly List<Node> open = new List<Node>();

        readonly IntPtr handle;
        readonly object closing = new object();
        int calls, isClosed;

        static Node()
        {
            AppDomain.CurrentDomain.DomainUnload += (sender, arguments) => CloseAll();
            AppDomain.CurrentDomain.ProcessExit += (sender, arguments) => CloseAll();
        }

        /// <summary>Starts the sidecar and waits for it, so call it while the game loads.</summary>
        public Node(NodeOptions options)
        {
            var opened = IntPtr.Zero;
            fixed (byte* network = Native.Encode(options.Network, "Network"))
            fixed (byte* sidecar = Native.Encode(options.Sidecar, "Sidecar"))
            fixed (byte* home = Native.Encode(options.Home, "Home"))
            fixed (byte* build = Native.Encode(options.Build, "Build"))
            {
                var raw = new Native.Options
                {
                    Network = network,
                    Sidecar = sidecar,
                    Home = home,
                    Build = build,
                    SpoolBytes = options.SpoolBytes,
                    OutboxBytes = options.OutboxBytes,
                    SealAfterMs = options.SealAfterMs,
                    Consent = options.Consent ? 1 : 0,
                };
                Native.Check(Native.peerloom_open(&raw, &opened));
            }
            handle = opened;
            lock (open) open.Add(this);
        }

        public Status Status
        {
            get
            {
                var raw = default(Native.Status);
                using (var call = Enter())
                    if (call.IsOpen) Native.Check(Native.peerloom_get_status(call.Node, &raw));
                return new Status(raw);
            }
        }

        /// <summary>Without consent nothing is recorded, and nothing recorded earlier is sent.</summary>
        public Result SetConsent(bool given)
        {
            using (var call = Enter())
                return call.IsOpen ? Native.Check(Native.peerloom_set_consent(call.Node, given ? 1 : 0)) : Result.Dropped;
        }

        /// <summary>Upload under this ticket from the studio's login, or with null under none.</summary>
        public Result SetTicket(string ticket)
        {
            var text = Native.Encode(ticket, "ticket");
            using (var call = Enter())
                return call.IsOpen ? Native.Check(Native.peerloom_set_ticket(call.Node, text)) : Result.Dropped;
        }

        /// <summary>Starts an episode. A server names the player, and the name stays on it.</summary>
        public Episode Begin(string stream, string player = null, bool bot = false)
        {
            byte[] streamText = Native.Encode(stream, "stream"), playerText = Native.Encode(player, "player");
            ulong id = 0;
            using (var call = Enter())
                if (call.IsOpen) Native.Check(Native.peerloom_begin(call.Node, streamText, playerText, bot ? 1 : 0, &id));
            return new Episode(this, id);
        }

        /// <summary>Ok once all that was recorded is acknowledged. After Pending, watch Status.Flushing.</summary>
        public Result Flush(uint timeoutMs = 0)
        {
            using (var call = Enter())
                return call.IsOpen ? Native.Check(Native.peerloom_flush(call.Node, timeoutMs)) : Result.Dropped;
        }

        /// <summary>
        /// Erases what a named player, or with null this whole device, has contributed. After Pending the request
        /// stands, through restarts too, and Status.Erasing tells when it is done.
        /// </summary>
        public Result Forget(string player = null, uint timeoutMs = 0)
        {
            var text = Native.Encode(player, "player");
            using (var call = Enter())
                return call.IsOpen ? Native.Check(Native.peerloom_forget(call.Node, text, timeoutMs)) : Result.Dropped;
        }

        /// <summary>A code with which the studio can erase a player's play, or null if it is not ready in time.</summary>
        public string ErasureCode(string player = null, uint timeoutMs = 1000)
        {
            var text = Native.Encode(player, "player");
            byte* code = stackalloc byte[Native.CodeBytes];
            using (var call = Enter())
            {
                if (!call.IsOpen) return null;
                var result = Native.Check(Native.peerloom_erasure_code(call.Node, text, code, timeoutMs));
                return result == Result.Ok ? Native.Decode(code) : null;
            }
        }

        /// <summary>
        /// Asks for a model's versions. `inputs` names what the game can feed it, and `outputs` what the game reads,
        /// with spaces between: "board legal", or "board:float32[8,8] legal:bool[20]". Only a version that fits comes.
        /// </summary>
        public Model Follow(string name, string inputs, string outputs)
        {
            byte[] text = Native.Encode(name, "name");
            byte[] fed = Native.Encode(inputs, "inputs"), read = Native.Encode(outputs, "outputs");
            using (var call = Enter())
                if (call.IsOpen) Native.Check(Native.peerloom_follow(call.Node, text, fed, read));
            return new Model(this, text);
        }

        /// <summary>
        /// What the studio has set under this name, or what this device's arm of an experiment gets, or else `fallback`.
        /// Episodes count for an experiment once the game has read its value.
        /// </summary>
        public double Value(string name, double fallback)
        {
            var key = Native.Encode(name, "name");
            using (var call = Enter())
                if (call.IsOpen) Native.Check(Native.peerloom_get_number(call.Node, key, &fallback));
            return fallback;
        }

        public bool Value(string name, bool fallback) => Value(name, fallback ? 1.0 : 0.0) != 0;

        /// <summary>As for a number. A list or an object comes as JSON.</summary>
        public string Value(string name, string fallback)
        {
            var key = Native.Encode(name, "name");
            byte* text = stackalloc byte[Native.ValueBytes];
            using (var call = Enter())
            {
                bool isFound = call.IsOpen && Native.Check(Native.peerloom_get_text(call.Node, key, text)) == Result.Ok;
                return isFound ? Native.Decode(text) : fallback;
            }
        }

        /// <summary>
        /// Waits for other threads' calls, abandons open episodes, and gives what was recorded up to timeoutMs to go
        /// out. What is left goes out in the next run.
        /// </summary>
        public void Close(uint timeoutMs = 3000)
        {
            lock (closing)
            {
                if (Interlocked.Exchange(ref isClosed, 1) == 1) return;
                while (Volatile.Read(ref calls) > 0) Thread.Sleep(1);
                Native.peerloom_close(handle, timeoutMs);
            }
            lock (open) open.Remove(this);
        }

        public void Dispose() => Close();

        internal static void CloseAll()
        {
            Node[] nodes;
            lock (open) nodes = open.ToArray();
            foreach (var node in nodes) node.Close();
        }

        internal Call Enter() => new Call(this);

        /// <summary>Keeps Close from freeing the node while a call into the library is under way.</summary>
        internal struct Call : IDisposable
        {
            readonly Node owner;

            public Call(Node node)
            {
                owner = null;
                if (Volatile.Read(ref node.isClosed) == 1) return; // So that later calls cannot keep Close waiting.
                Interlocked.Increment(ref node.calls);
                if (Volatile.Read(ref node.isClosed) == 0) owner = node;
                else Interlocked.Decrement(ref node.calls);
            }

            public bool IsOpen => owner != null;

            public IntPtr Node => owner.handle;

            public void Dispose()
            {
                if (owner != null) Interlocked.Decrement(ref owner.calls);
            }
        }
    }
}
