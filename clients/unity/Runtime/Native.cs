using System;
using System.Runtime.InteropServices;
using System.Text;

namespace Peerloom
{
    /// <summary>peerloom.h in C#. Every type is blittable and nothing calls back, as IL2CPP prefers.</summary>
    internal static unsafe class Native
    {
        const string Library = "peerloom";
        const CallingConvention C = CallingConvention.Cdecl;

        public const int CodeBytes = 80, ValueBytes = 1024, VersionBytes = 72, PathBytes = 4096, ProblemBytes = 508, Reasons = 6;

        static readonly UTF8Encoding Strict = new UTF8Encoding(false, true);

        public enum Type
        {
            Bool = 1, Int8, Int16, Int32, Int64, UInt8, UInt16, UInt32, UInt64, Float16, Float32, Float64, Text
        }

        [StructLayout(LayoutKind.Sequential)]
        public struct Options
        {
            public byte* Network, Sidecar, Home, Build;
            public ulong SpoolBytes, OutboxBytes;
            public uint SealAfterMs;
            public int Consent;
        }

        [StructLayout(LayoutKind.Sequential)]
        public struct Value
        {
            public IntPtr Name;
            public Type Type;
            public IntPtr Data, Count, Stride;
        }

        [StructLayout(LayoutKind.Sequential)]
        public struct Model
        {
            public fixed byte Version[VersionBytes];
            public fixed byte Path[PathBytes];
        }

        [StructLayout(LayoutKind.Sequential)]
        public struct Status
        {
            public ulong Samples;
            public fixed ulong Dropped[Reasons];
            public ulong Undeclared, OpenEpisodes, SidecarPid, SidecarRestarts;
            public int Consent, Flushing, Erasing;
            public fixed byte Problem[ProblemBytes];
        }

        [DllImport(Library, CallingConvention = C)]
        public static extern byte* peerloom_error();

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_open(Options* options, IntPtr* node);

        [DllImport(Library, CallingConvention = C)]
        public static extern void peerloom_close(IntPtr node, uint timeoutMs);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_set_consent(IntPtr node, int given);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_set_ticket(IntPtr node, byte[] ticket);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_begin(IntPtr node, byte[] stream, byte[] player, int bot, ulong* episode);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_record(IntPtr node, ulong episode, Value* values, IntPtr count);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_record_batch(IntPtr node, ulong episode, Value* values, IntPtr count, IntPtr samples);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_outcome(IntPtr node, ulong episode, Value* values, IntPtr count);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_set_bot(IntPtr node, ulong episode, int bot);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_end(IntPtr node, ulong episode, int ending, Value* last, IntPtr count);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_flush(IntPtr node, uint timeoutMs);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_forget(IntPtr node, byte[] player, uint timeoutMs);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_erasure_code(IntPtr node, byte[] player, byte* code, uint timeoutMs);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_remember(
            IntPtr node, byte[] model, byte[] player, Value* values, IntPtr count, IntPtr samples, uint timeoutMs);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_recall(
            IntPtr node, byte[] model, byte[] player, byte[] name, double* numbers, IntPtr capacity, IntPtr* count, uint timeoutMs);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_follow(IntPtr node, byte[] name, byte[] inputs, byte[] outputs);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_newest(IntPtr node, byte[] name, Model* model);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_use(IntPtr node, byte[] name, byte[] version);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_get_number(IntPtr node, byte[] name, double* number);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_get_text(IntPtr node, byte[] name, byte* text);

        [DllImport(Library, CallingConvention = C)]
        public static extern int peerloom_get_status(IntPtr node, Status* status);

        /// <summary>Turns a negative result into an exception. Call it on the thread that got the result.</summary>
        public static Result Check(int result)
        {
            if (result < 0) throw new PeerloomException((Failure)result, Decode(peerloom_error()));
            return (Result)result;
        }

        /// <summary>The most bytes that Encode writes for this text.</summary>
        public static int BytesMax(string text) => checked(3 * text.Length + 1);

        /// <summary>Writes UTF-8 and a NUL, and returns how many bytes that took.</summary>
        public static int Encode(string text, byte[] into, int at, string what)
        {
            if (text.IndexOf('\0') >= 0) throw new PeerloomException(Failure.BadValue, what + " holds a NUL character");
            try
            {
                int size = Strict.GetBytes(text, 0, text.Length, into, at);
                into[at + size] = 0;
                return size + 1;
            }
            catch (EncoderFallbackException)
            {
                throw new PeerloomException(Failure.BadValue, what + " holds half of a surrogate pair");
            }
        }

        public static byte[] Encode(string text, string what)
        {
            if (text == null) return null;
            var bytes = new byte[BytesMax(text)];
            Encode(text, bytes, 0, what);
            return bytes;
        }

        public static string Decode(byte* text)
        {
            int size = 0;
            while (text[size] != 0) size++;
            return size == 0 ? "" : Encoding.UTF8.GetString(text, size);
        }
    }
}
