using System;

namespace Peerloom
{
    /// <summary>A model whose versions the game follows, from Node.Follow. It is for one thread at a time.</summary>
    public sealed unsafe class Model
    {
        readonly Node node;
        readonly byte[] name;

        internal Model(Node node, byte[] name)
        {
            this.node = node;
            this.name = name;
        }

        /// <summary>The newest verified version at the last Poll. While it is null, the game's fallback plays.</summary>
        public string Version { get; private set; }

        /// <summary>That version as a self-contained .onnx file, or null.</summary>
        public string Path { get; private set; }

        /// <summary>Whether Version has changed. It allocates only then, so it suits every frame.</summary>
        public bool Poll()
        {
            var newest = default(Native.Model);
            bool isFound;
            using (var call = node.Enter())
            {
                if (!call.IsOpen) return false;
                isFound = Native.Check(Native.peerloom_newest(call.Node, name, &newest)) == Result.Ok;
            }
            if (isFound ? IsVersion(newest.Version) : Version == null) return false;
            Version = isFound ? Native.Decode(newest.Version) : null;
            Path = isFound ? Native.Decode(newest.Path) : null;
            return true;
        }

        /// <summary>States which version plays from now on, or with null that the fallback does. Samples carry it.</summary>
        public void Use(string version)
        {
            using (var call = node.Enter())
                if (call.IsOpen) Native.Check(Native.peerloom_use(call.Node, name, Native.Encode(version, "version")));
        }

        /// <summary>
        /// Adds samples of numbers to a player's history for this model. It outlasts the run, never leaves the device,
        /// and is erased by Node.Forget. After Pending they may not have been stored.
        /// </summary>
        public Result Remember(Values values, int samples = 1, string player = null, uint timeoutMs = 1000)
        {
            if (values == null || samples < 1) throw new PeerloomException(Failure.BadUse, "give at least one sample");
            var who = Native.Encode(player, "player");
            using (var call = node.Enter())
            fixed (byte* bytes = values.Bytes)
            fixed (Native.Value* bound = values.Bound)
            {
                if (!call.IsOpen) return Result.Dropped;
                values.Bind(bytes, samples);
                var count = (IntPtr)values.Count;
                return Native.Check(Native.peerloom_remember(call.Node, name, who, bound, count, (IntPtr)samples, timeoutMs));
            }
        }

        /// <summary>One value of every remembered sample, oldest first and flat. Null if the sidecar does not answer.</summary>
        public double[] Recall(string value, string player = null, uint timeoutMs = 1000)
        {
            byte[] who = Native.Encode(player, "player"), key = Native.Encode(value, "value");
            for (var numbers = new double[1000]; ; )
            {
                IntPtr count;
                int result;
                using (var call = node.Enter())
                fixed (double* first = numbers)
                {
                    if (!call.IsOpen) return null;
                    result = Native.peerloom_recall(call.Node, name, who, key, first, (IntPtr)numbers.Length, &count, timeoutMs);
                }
                bool fits = (int)count <= numbers.Length;
                Array.Resize(ref numbers, (int)count);
                if (fits) return Native.Check(result) == Result.Ok ? numbers : null;
            }
        }

        bool IsVersion(byte* digits)
        {
            if (Version == null) return false;
            for (int i = 0; i < Version.Length; i++)
                if (digits[i] != Version[i]) return false;
            return true;
        }
    }
}
