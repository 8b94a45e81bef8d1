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

        bool IsVersion(byte* digits)
        {
            if (Version == null) return false;
            for (int i = 0; i < Version.Length; i++)
                if (digits[i] != Version[i]) return false;
            return true;
        }
    }
}
