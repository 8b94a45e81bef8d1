// The few of Unity's declarations that the package and its samples use, so that Mono can compile and run them.
using System;
using System.Reflection;

namespace UnityEngine
{
    public class MonoBehaviour { }

    public enum RuntimeInitializeLoadType { SubsystemRegistration }

    public sealed class RuntimeInitializeOnLoadMethodAttribute : Attribute
    {
        public RuntimeInitializeOnLoadMethodAttribute(RuntimeInitializeLoadType loadType) { }
    }

    public static class PlayerPrefs
    {
        public static int GetInt(string key, int defaultValue) => defaultValue;
        public static void SetInt(string key, int value) { }
        public static void Save() { }
    }

    public static class Application
    {
        public static string streamingAssetsPath => "Assets/StreamingAssets";
        public static string persistentDataPath => "saves";
        public static event Action quitting;

        /// <summary>Plays the script of this name for 100 frames, and quits.</summary>
        static void Main(string[] arguments)
        {
            const BindingFlags any = BindingFlags.Instance | BindingFlags.Static | BindingFlags.NonPublic;
            foreach (var method in Type.GetType("Peerloom.UnityLifetime").GetMethods(any))
                if (method.IsDefined(typeof(RuntimeInitializeOnLoadMethodAttribute))) method.Invoke(null, null);
            var script = Activator.CreateInstance(Type.GetType(arguments[0]));
            Action<string> send = message => script.GetType().GetMethod(message, any)?.Invoke(script, null);
            send("OnEnable");
            for (int frame = 0; frame < 100; frame++) send("Update");
            quitting();
            send("Update"); // As other scripts' OnDisable may record after the node has closed.
            send("OnDisable");
        }
    }
}

namespace UnityEditor
{
    public sealed class InitializeOnLoadMethodAttribute : Attribute { }

    public static class AssemblyReloadEvents
    {
        public delegate void AssemblyReloadCallback();
        public static event AssemblyReloadCallback beforeAssemblyReload { add { } remove { } }
    }

    public static class EditorApplication
    {
        public static event Action quitting { add { } remove { } }
    }
}
