using System;

namespace Peerloom
{
    /// <summary>A sample or an outcome. `peerloom codegen` writes structs that implement it.</summary>
    public interface IValues
    {
        void AddTo(Values values);
    }

    /// <summary>
    /// Fields' values by name, copied as they are added. An array is flat, in row-major order. Clear it and use it
    /// again: once it has grown to fit, it allocates nothing. It is for one thread at a time.
    /// </summary>
    public sealed unsafe class Values
    {
        struct Entry
        {
            public string Name;
            public Native.Type Type;
            public int NameAt, DataAt, Count; // Text is Count pointers, and after them the strings.
        }

        Entry[] entries = new Entry[8];
        byte[] bytes = new byte[256];
        int used;

        internal Native.Value[] Bound = new Native.Value[8];

        public int Count { get; private set; }

        internal byte[] Bytes => bytes;

        public Values Clear()
        {
            Count = used = 0;
            return this;
        }

        public Values Add(string name, bool value) => Put(name, Native.Type.Bool, &value, sizeof(bool));
        public Values Add(string name, sbyte value) => Put(name, Native.Type.Int8, &value, sizeof(sbyte));
        public Values Add(string name, short value) => Put(name, Native.Type.Int16, &value, sizeof(short));
        public Values Add(string name, int value) => Put(name, Native.Type.Int32, &value, sizeof(int));
        public Values Add(string name, long value) => Put(name, Native.Type.Int64, &value, sizeof(long));
        public Values Add(string name, byte value) => Put(name, Native.Type.UInt8, &value, sizeof(byte));
        public Values Add(string name, ushort value) => Put(name, Native.Type.UInt16, &value, sizeof(ushort));
        public Values Add(string name, uint value) => Put(name, Native.Type.UInt32, &value, sizeof(uint));
        public Values Add(string name, ulong value) => Put(name, Native.Type.UInt64, &value, sizeof(ulong));
        public Values Add(string name, float value) => Put(name, Native.Type.Float32, &value, sizeof(float));
        public Values Add(string name, double value) => Put(name, Native.Type.Float64, &value, sizeof(double));

        public Values Add(string name, bool[] values) => Put(name, Native.Type.Bool, values);
        public Values Add(string name, sbyte[] values) => Put(name, Native.Type.Int8, values);
        public Values Add(string name, short[] values) => Put(name, Native.Type.Int16, values);
        public Values Add(string name, int[] values) => Put(name, Native.Type.Int32, values);
        public Values Add(string name, long[] values) => Put(name, Native.Type.Int64, values);
        public Values Add(string name, byte[] values) => Put(name, Native.Type.UInt8, values);
        public Values Add(string name, ushort[] values) => Put(name, Native.Type.UInt16, values);
        public Values Add(string name, uint[] values) => Put(name, Native.Type.UInt32, values);
        public Values Add(string name, ulong[] values) => Put(name, Native.Type.UInt64, values);
        public Values Add(string name, float[] values) => Put(name, Native.Type.Float32, values);
        public Values Add(string name, double[] values) => Put(name, Native.Type.Float64, values);

        public Values Add(string name, string value)
        {
            var entry = Start(name, Native.Type.Text, 1, IntPtr.Size);
            AppendText(value, name);
            return Finish(entry);
        }

        public Values Add(string name, string[] values)
        {
            if (values == null) throw IsNull(name);
            var entry = Start(name, Native.Type.Text, values.Length, checked(values.Length * IntPtr.Size));
            foreach (var value in values) AppendText(value, name);
            return Finish(entry);
        }

        /// <summary>Fills Bound with pointers into Bytes, which the caller has pinned at `start`.</summary>
        internal void Bind(byte* start, int samples)
        {
            for (int i = 0; i < Count; i++)
            {
                var entry = entries[i];
                if (entry.Count % samples != 0)
                    throw new PeerloomException(
                        Failure.BadValue, $"field '{entry.Name}' has {entry.Count} elements for {samples} samples");
                byte* data = start + entry.DataAt;
                if (entry.Type == Native.Type.Text) PointAtStrings((byte**)data, entry.Count);
                Bound[i].Name = (IntPtr)(start + entry.NameAt);
                Bound[i].Type = entry.Type;
                Bound[i].Data = (IntPtr)data;
                Bound[i].Count = (IntPtr)(entry.Count / samples);
            }
        }

        static void PointAtStrings(byte** pointers, int count)
        {
            var text = (byte*)(pointers + count);
            for (int i = 0; i < count; i++)
            {
                pointers[i] = text;
                while (*text != 0) text++;
                text++;
            }
        }

        Values Put(string name, Native.Type type, void* value, int size)
        {
            var entry = Start(name, type, 1, size);
            for (int i = 0; i < size; i++) bytes[entry.DataAt + i] = ((byte*)value)[i];
            return Finish(entry);
        }

        Values Put(string name, Native.Type type, Array values)
        {
            if (values == null) throw IsNull(name);
            int size = Buffer.ByteLength(values);
            var entry = Start(name, type, values.Length, size);
            Buffer.BlockCopy(values, 0, bytes, entry.DataAt, size);
            return Finish(entry);
        }

        Entry Start(string name, Native.Type type, int count, int size)
        {
            var entry = new Entry { Name = name, Type = type, Count = count, NameAt = used };
            AppendText(name, "a field's name");
            entry.DataAt = used = (used + 7) & ~7; // Aligned for any element.
            Reserve(size);
            used += size;
            return entry;
        }

        Values Finish(Entry entry)
        {
            if (Count == entries.Length)
            {
                Array.Resize(ref entries, 2 * Count);
                Array.Resize(ref Bound, 2 * Count);
            }
            entries[Count++] = entry;
            return this;
        }

        void AppendText(string text, string what)
        {
            if (text == null) throw IsNull(what);
            Reserve(Native.BytesMax(text));
            used += Native.Encode(text, bytes, used, what);
        }

        void Reserve(int size)
        {
            if (size > bytes.Length - used) Array.Resize(ref bytes, checked(2 * (used + size)));
        }

        static Exception IsNull(string what) => new PeerloomException(Failure.BadValue, what + " is null");
    }
}
